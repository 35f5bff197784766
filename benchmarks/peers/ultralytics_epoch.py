"""Train one epoch, then print Ultralytics' version and the image and label counts that it read.

Usage: python ultralytics_epoch.py MODEL DATA_YAML OUTPUT
"""

import shutil
import sys

import matplotlib
import ultralytics
from ultralytics.utils import USER_CONFIG_DIR

model_name, config_path, output_directory = sys.argv[1:]
ultralytics.settings.update(sync=False)
for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # otherwise it downloads them, even when offline
    shutil.copy(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", USER_CONFIG_DIR / font)
model = ultralytics.YOLO(model_name)
model.train(
    data=config_path,
    project=output_directory,
    epochs=1,
    imgsz=320,
    batch=4,
    workers=0,
    device="cpu",
    pretrained=False,
    plots=False,
)
images = [*model.trainer.train_loader.dataset.labels, *model.trainer.test_loader.dataset.labels]
print(ultralytics.__version__, len(images), sum(len(image["cls"]) for image in images))
