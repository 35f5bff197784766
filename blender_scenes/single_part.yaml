# yaml-language-server: $schema=scene.schema.json
# The scanner circles one part and sees it from every side. To scan your own, copy this file and
# change `class` and `model`.
frames: 3600
objects:
  - class: gripper
    model: ../cad_models/scara_cell/srx611/gripper.glb
    position: [0, 0, 0]
environment:
  floor: false
camera:
  resolution: [640, 480]
  orbit:
    rings: 10
    elevation: [-85, 85]
    roll: [-180, 180]
    fill: [0.3, 0.95]
