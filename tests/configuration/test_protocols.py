"""The words for the field's protocols."""

import pytest

from ocl_jax.configuration import flags
from ocl_jax.errors import UserError
from ocl_jax.experiments.study import Setup
from ocl_jax.training import run
from tests.support import quick, split_digits

pytestmark = pytest.mark.usefixtures("own_code")


@pytest.mark.parametrize(
    ("spec", "least"),
    [
        ("online.py:scr,split_cifar100", 80),
        ("online.py:er,fixmatch,semi_cifar100", 60),
        pytest.param(
            "openacl.py:openacl_plus,few_labels,semi_cifar100", 80, marks=pytest.mark.slow
        ),
        ("offline.py:er,b0_inc10", 60),
        ("offline.py:der++,b50_inc10", 60),
        ("cil_qud.py:cil_qud_plus,b50_inc10", 60),
        ("frozen.py:simplecil", 80),
        ("frozen.py:ranpac", 90),
    ],
)
@pytest.mark.slow
def test_each_protocol_and_baseline_learns_the_digits(spec, least):
    config = flags.load(f"configs/{spec},digits")
    keeps_backbone = "frozen" in spec or "few_labels" in spec
    results = run(config if keeps_backbone else quick(config), "run", progress=False)
    assert len(results["class_names"]) == 10
    assert results["config"]["setting"] == "class_il"
    assert results["metrics"]["pooled_acc"] > least
    sizes, stages = results["data"]["evaluated_images"], []
    for count, row in enumerate(results["accuracy_matrix"], 1):
        hits = sum(x * n for x, n in zip(row[:count], sizes, strict=False))
        stages.append(hits / sum(sizes[:count]))
    assert results["metrics"]["pooled_aaa"] == pytest.approx(sum(stages) / len(stages), abs=1e-3)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            "online.py:er,split_cifar100",
            "data.name=cifar100 data.num_tasks=10 data.classes_per_task=10 data.label_fraction=1.0 "
            "method.memory_size=5000 method.replay_size=10 method.updates_per_batch=1 "
            "method.learning_rate=0.1 method.annealing=0.0 setting=class_il",
        ),
        ("online.py:scr,split_cifar100", "method.replay_size=100 method.updates_per_batch=1"),
        (
            "openacl.py:openacl_plus,split_cifar100",
            "method.replay_size=30 method.updates_per_batch=1 method.memory_size=5000",
        ),
        ("openacl.py:semi_cifar100", "data.unlabeled=current data.label_fraction=0.05"),
        (
            "offline.py:icarl,b0_inc10",
            "data.class_order=icarl method.memory_per_class=20 method.fixed_total=True "
            "method.epochs=70 model.width=16",
        ),
        ("offline.py:er,b50_inc10", "data.num_tasks=6 method.memory_size=2000 method.epochs=170"),
        ("offline.py:er,b0_inc10,fast", "data.name=cifar100 model.name=fast method.epochs=3"),
        ("frozen.py:cifar100", "model.pretrained=facebook/dinov2-small model.frozen=True"),
        ("online.py:frozen,cifar10,resnet50", "model.pretrained=timm/resnet50.a1_in1k"),
    ],
)
def test_a_word_sets_its_protocol(spec, expected):
    fields = Setup(f"configs/{spec}").fields
    assert {f"{name}={value}" for name, value in fields.items()} >= set(expected.split())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("online.py:split_cifar100,cifar10", "for cifar100, not for cifar10"),
        ("online.py:split_cifar100,task_il", "a protocol in Class-IL"),
        ("frozen.py:semi_cifar100", "exclude each other"),
        ("frozen.py:vit_b16,resnet50", "exclude each other"),
        ("offline.py:b0_inc10,tasks20", "exclude each other"),
    ],
)
def test_words_that_do_not_go_together_are_refused(spec, message):
    with pytest.raises(UserError, match=message):
        flags.load(f"configs/{spec}")


def test_a_share_of_the_test_images_is_taken_of_each_class():
    whole, share = split_digits().test[0], split_digits(test_fraction=0.25).test[0]
    for label in (0, 1):
        rows = whole.rows[whole.labels == label]
        assert share.rows[share.labels == label].tolist() == rows[: -(-len(rows) // 4)].tolist()
