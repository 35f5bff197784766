# yaml-language-server: $schema=scene.schema.json
# A Sony SRX-611 over a pallet of four numbered seats. Each seat holds a cube or is empty.
frames: 36000
objects:
  - model: ../cad_models/scara_cell/cell.glb
    position: [0, 0, 0]
  - model: ../cad_models/scara_cell/srx611.urdf
    position: [0, 0.45, 0.8]
    rotation: [0, 0, -90]
  - model: ../cad_models/scara_cell/pallet.glb
    position: [[-0.15, 0.15], 0, 0.8]
    chance: 0.93  # the other frames hold no object
    children:
      - {class: digit_1, model: ../cad_models/scara_cell/digit_1.glb, position: [-0.08, 0.034, 0.014]}
      - {class: digit_2, model: ../cad_models/scara_cell/digit_2.glb, position: [0.08, 0.034, 0.014]}
      - {class: digit_3, model: ../cad_models/scara_cell/digit_3.glb, position: [-0.08, -0.034, 0.014]}
      - {class: digit_4, model: ../cad_models/scara_cell/digit_4.glb, position: [0.08, -0.034, 0.014]}
      - slots: [[-0.026, 0.034, 0.014], [0.026, 0.034, 0.014], [-0.026, -0.034, 0.014], [0.026, -0.034, 0.014]]
        one_of:
          - model: &seat ../cad_models/scara_cell/seat.glb
            children:
              - &cube
                class: blue_cube
                model: ../cad_models/scara_cell/cube.stl
                units: mm
                position: [[-0.0005, 0.0005], [-0.0005, 0.0005], 0.002]
                rotation: [0, 0, [-1.5, 1.5]]
                material: {hsv: [222, 0.80, 0.70], roughness: [0.25, 0.5]}
          - model: *seat
            children:
              - <<: *cube
                class: red_cube
                material: {hsv: [358, 0.80, 0.75], roughness: [0.25, 0.5]}
          - model: *seat
            class: empty_cube
          - model: *seat
            children:
              - <<: *cube
                class: grey_cube
                material: {hsv: [215, 0.04, 0.55], jitter: [20, 0.03, 0.08], roughness: [0.25, 0.5]}
environment:
  clutter: 0  # the cell is its own
camera:
  resolution: [1920, 1080]
  fov: 60
  look_at: [0, 0, 0.82]
  orbit:
    radius: [0.38, 0.8]
    elevation: [28, 80]
    roll: [-12, 12]
