"""The classifier that one writes with transformers and scikit-learn, in place of a model folder.

python peer_script.py update MODEL_FILE CLASS_FOLDERS
python peer_script.py predict MODEL_FILE DIR_OR_FILE
"""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Model

_SIDE, _BATCH = 224, 16
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def decoded(path: Path) -> np.ndarray:
    """Returns an image stretched to a square."""
    image = Image.open(path)
    image.draft(None, (2 * _SIDE, 2 * _SIDE))
    return np.asarray(image.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))


@torch.inference_mode()
def features(paths: list[Path]) -> np.ndarray:
    """Returns DINOv2-small's class token of each image."""
    model = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    with ThreadPoolExecutor() as pool:
        images = torch.from_numpy(np.stack(list(pool.map(decoded, paths))))
    batches = (((x / 255 - _MEAN) / _STD).permute(0, 3, 1, 2) for x in images.split(_BATCH))
    return torch.cat([model(x).pooler_output for x in batches]).numpy()


def main(verb: str, model: Path, place: Path) -> None:
    """Fits and saves a logistic regression, or prints its label for each image."""
    paths = sorted(place.rglob("*.jpg")) or [place]
    if verb == "update":
        from sklearn.linear_model import LogisticRegression  # Predicting need not wait for it.

        fit = LogisticRegression(max_iter=1000).fit(features(paths), [p.parent.name for p in paths])
        np.savez(model, weights=fit.coef_, biases=fit.intercept_, classes=fit.classes_)
    else:
        saved = np.load(model)
        labels = saved["classes"][
            (features(paths) @ saved["weights"].T + saved["biases"]).argmax(1)
        ]
        csv.writer(sys.stdout).writerows([("path", "label"), *zip(paths, labels, strict=True)])


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
