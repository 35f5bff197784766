"""`synth.match`: measures class colours in photos and writes them into a scene."""
