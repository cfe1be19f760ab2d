"""Methods: frozen dataclasses of hyperparameters, with a pure `init` and `step`."""

from ocl_jax._options import option
from ocl_jax.methods.add_ons import AddOn
from ocl_jax.methods.base import Method, Phase
from ocl_jax.methods.frozen.ridge import RanPAC, Ridge
from ocl_jax.methods.frozen.simplecil import SimpleCIL
from ocl_jax.methods.moving_means import MovingMeans
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.bounds import MTATLower, MTLower, MTUpper
from ocl_jax.methods.offline.dmc import DMC
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.offline.icarl import ICaRL
from ocl_jax.methods.offline.il2m import IL2M
from ocl_jax.methods.offline.lwf_mc import LwFMC, LwFMCMB
from ocl_jax.methods.offline.replay import OfflineDER, OfflineER
from ocl_jax.methods.online.autonovel import AutoNovel
from ocl_jax.methods.online.der import DER
from ocl_jax.methods.online.distillmatch import DistillMatch
from ocl_jax.methods.online.dvc import DVC
from ocl_jax.methods.online.er import ER
from ocl_jax.methods.online.er_ace import ERACE
from ocl_jax.methods.online.fact import FACT
from ocl_jax.methods.online.gem import GEM
from ocl_jax.methods.online.gss import GSS
from ocl_jax.methods.online.icarl import OnlineICaRL
from ocl_jax.methods.online.independent import Independent
from ocl_jax.methods.online.joint import Joint
from ocl_jax.methods.online.orca import ORCA
from ocl_jax.methods.online.refresh import Refresh
from ocl_jax.methods.online.scr import SCR
from ocl_jax.methods.online.single import Single
from ocl_jax.methods.online.vr_mcl import VRMCL
from ocl_jax.methods.openacl.free import OpenACLFree
from ocl_jax.methods.openacl.method import OpenACL
from ocl_jax.methods.openacl.plus import OpenACLPlus
from ocl_jax.methods.qud import cil_qud
from ocl_jax.methods.qud.cil_qud import CILQUD
from ocl_jax.methods.qud.mtat_upper import MTATUpper
from ocl_jax.methods.qud.plus import CILQUDPlus
from ocl_jax.methods.qud.rcil_qud import RCILQUD, RobustVanilla
from ocl_jax.methods.qud.robust_plus import RCILQUDPlus
from ocl_jax.methods.qud.vanilla import Vanilla, VanillaAuxiliary
from ocl_jax.methods.readout import AdaptiveAttack, Readout
from ocl_jax.methods.readouts import SWITCHED, stored_features
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import State

__all__ = [
    "CILQUD",
    "ER",
    "RCILQUD",
    "AdaptiveAttack",
    "AddOn",
    "CILQUDPlus",
    "ExemplarMethod",
    "Joint",
    "Method",
    "MovingMeans",
    "OfflineMethod",
    "OpenACL",
    "OpenACLFree",
    "OpenACLPlus",
    "Phase",
    "Readout",
    "ReplayMethod",
    "Ridge",
    "Single",
    "State",
    "option",
    "stored_features",
]

METHODS: dict[str, type[Method]] = {
    "openacl": OpenACL,
    "openacl_plus": OpenACLPlus,
    "openacl_free": OpenACLFree,
    "single": Single,
    "joint": Joint,
    "er": ER,
    "independent": Independent,
    "gem": GEM,
    "online_icarl": OnlineICaRL,
    "gss": GSS,
    "der": DER,
    "er_ace": ERACE,
    "dvc": DVC,
    "distillmatch": DistillMatch,
    "orca": ORCA,
    "autonovel": AutoNovel,
    "fact": FACT,
    "refresh": Refresh,
    "vr_mcl": VRMCL,
    "scr": SCR,
    "cil_qud": CILQUD,
    "rcil_qud": RCILQUD,
    "cil_qud_plus": CILQUDPlus,
    "rcil_qud_plus": RCILQUDPlus,
    "vanilla": Vanilla,
    "vanilla_auxiliary": VanillaAuxiliary,
    "robust_vanilla": RobustVanilla,
    "lwf_mc": LwFMC,
    "lwf_mcmb": LwFMCMB,
    "icarl": ICaRL,
    "il2m": IL2M,
    "dmc": DMC,
    "mt_lower": MTLower,
    "mt_upper": MTUpper,
    "mtat_lower": MTATLower,
    "mtat_upper": MTATUpper,
    "offline_er": OfflineER,
    "offline_der": OfflineDER,
    "simplecil": SimpleCIL,
    "ridge": Ridge,
    "ranpac": RanPAC,
}

READOUTS: dict[str, Readout] = {
    one.name: one for one in (*cil_qud.READOUTS, MovingMeans(), *SWITCHED)
}
"""Ours, in the order of a table's rows."""
