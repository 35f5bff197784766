from tests.detection.colour_finder import run as run
