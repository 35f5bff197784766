from functools import partial

import cv2
import numpy as np
import pytest

import synth
from synth.detection.boxes import compute_iou_matrix
from tests.training.toys import NAMES, make_toy_frame, write_toy_dataset


@pytest.mark.slow
def test_detect_with_trained_model_tracks_upscaled_video(tmp_path, request):
    torch = pytest.importorskip("torch")
    # Torch's threads spin as they wait for each other, which takes minutes on a busy machine.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    dataset = write_toy_dataset(tmp_path / "toys", train=32, val=8)
    settings = {"backbone": "test_resnet", "weights": "none", "input_wh": (96, 64), "crop": 64}
    run = synth.train(dataset, tmp_path / "run", steps=150, batch=4, workers=0, **settings).folder
    score = synth.evaluate(run, dataset)
    assert score.map50 > 0.9 and score.best_f1 > 0.9

    rgb, labels = make_toy_frame(99)
    video_path, codec = tmp_path / "toys.avi", cv2.VideoWriter.fourcc(*"MJPG")
    video = cv2.VideoWriter(str(video_path), codec, 10, (288, 192))
    for frame in [np.full_like(rgb, 110)] * 10 + [rgb] * 20 + [np.full_like(rgb, 110)] * 10:
        video.write(frame[..., ::-1].repeat(3, 0).repeat(3, 1))
    video.release()
    results = []
    options = {"confidence": score.best_confidence, "events": True, "listener": results.append}
    totals = synth.detect(run, video_path, **options).totals
    assert {
        name: (total.objects, total.duration_s) for name, total in totals.items()
    } == dict.fromkeys(NAMES, (1, pytest.approx(2)))
    for detected in results[10].objects:
        assert (
            compute_iou_matrix(
                np.array([detected.box_xyxy]), 3 * np.array([dict(labels)[detected.class_id]])
            )
            > 0.7
        )
