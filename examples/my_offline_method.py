"""Weight aligning (Zhao et al., 2020), an offline method with a memory and a teacher."""

import jax.numpy as jnp

from ocl_jax import losses
from ocl_jax.methods import ExemplarMethod
from ocl_jax.presets import offline_config
from ocl_jax.training import register


@register("weight_aligning")
class WeightAligning(ExemplarMethod):
    align: bool = True  # --config.method.align

    def init(self, key, image_shape):
        return with_teacher(super().init(key, image_shape))

    def begin_task(self, key, state, data):
        return super().begin_task(key, with_teacher(state), data)

    def loss(self, key, state, batches, task):
        batch, old = batches["labeled"], task.seen & ~task.current  # New and stored images.
        pixels, teacher = self.view(key, batch), state.replace(**state.extras["teacher"])
        taught = self.logits(teacher, self.embed(teacher, pixels))
        features, state = self.forward(state, pixels, batch.mask)
        logits, share = self.logits(state, features), old.sum() / task.seen.sum()
        error = losses.cross_entropy(logits, batch.labels, mask=batch.mask, class_mask=task.seen)
        drift = losses.distillation(logits, taught, mask=batch.mask, class_mask=old)
        return (1 - share) * error + share * drift, (state, {"distillation": drift})

    def end_task(self, key, state, data):
        state = super().end_task(key, state, data)  # Picks the best epoch, and stores images.
        new, old = data.task.current, data.task.seen & ~data.task.current
        if not (self.align and old.any()):
            return state
        head = state.params["head"]
        lengths = jnp.linalg.norm(head["kernel"], axis=0)
        scale = jnp.where(new, lengths.mean(where=old) / lengths.mean(where=new), 1)
        return state.replace(params={**state.params, "head": {k: scale * head[k] for k in head}})


def with_teacher(state):
    return state.keeping(teacher={"params": state.params, "batch_stats": state.batch_stats})


def get_config(words=""):
    return offline_config("weight_aligning", words)
