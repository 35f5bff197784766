import numpy as np
import supervision
import yaml

from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_format import format_box_labels, format_data_yaml
from tests.support import read_records


def test_format_box_labels_for_any_box_round_trips_within_0_to_1():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        size = rng.integers(16, 8192, 2)
        low = rng.uniform(-0.5, 0.9, 2).clip(0) * size
        high = np.minimum(low + rng.uniform(1, 1.5 * size), size)
        fields = format_box_labels([(0, [*low, *high])], size).split()[1:]
        for dtype in (np.float32, np.float64):
            centre, extent = np.array(fields, dtype).reshape(2, 2)
            ends = np.array([centre - extent / 2, centre + extent / 2])
            assert ends.min() >= 0 and ends.max() <= 1
            assert np.allclose(ends * size, [low, high], atol=0.03, rtol=0)


def test_format_data_yaml_with_yaml_like_names_keeps_them_as_strings():
    names = ["0", "no", "a: b", "#1", "Größe"]
    assert yaml.safe_load(format_data_yaml(names))["names"] == names


def test_rendered_dataset_read_by_supervision_has_the_recorded_boxes(scara_dataset):
    detections_by_index = {}
    for split in ("train", "val"):
        paths = (
            scara_dataset / name for name in (f"images/{split}", f"labels/{split}", "data.yaml")
        )
        for path, _, detections in supervision.DetectionDataset.from_yolo(*map(str, paths)):
            detections_by_index[int(path[-10:-4])] = detections
    assert sum(map(len, detections_by_index.values())) > 40
    for record in read_records(scara_dataset):
        boxes, detections = get_labelled_boxes(record), detections_by_index[record["index"]]
        assert detections.class_id.tolist() == [class_id for class_id, _ in boxes]
        assert np.allclose(detections.xyxy.ravel(), np.ravel([box for _, box in boxes]), atol=0.01)
