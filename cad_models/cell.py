"""The assembly of all static equipment."""

from cad_models import electrics, pneumatics, stations
from cad_models.assembly import Assembly, make_part, place_parts, repeat_grid
from cad_models.conveyor import make_conveyor
from cad_models.frame import make_frame
from cad_models.layout import ROBOT_Y, TABLE_TOP_Z
from cad_models.materials import BLACK_PLASTIC
from cad_models.shapes import make_hose


def make_cell() -> Assembly:
    return (
        make_frame()
        + make_conveyor()
        + place_parts(_make_front_equipment() + _make_inner_equipment(), (0, 0, TABLE_TOP_Z))
        + place_parts(electrics.make_signal_tower(), (740, 1080, TABLE_TOP_Z))
        + place_parts(electrics.make_controller_cabinet(), (1200, 700, 0))
    )


def _make_front_equipment() -> Assembly:
    return (
        place_parts(electrics.make_cable_duct(4), (0, -195, 0))
        + place_parts(pneumatics.make_valve_island(), (-90, -305, 0))
        + place_parts(pneumatics.make_service_unit(), (-280, -305, 0))
        + place_parts(electrics.make_terminal_strip(), (140, -265, 0))
        + place_parts(electrics.make_sensor_hub(), (340, -265, 0))
        + place_parts(stations.make_bushing_magazine(), (160, -370, 0))
        + place_parts(electrics.make_operator_panel(), (430, -400, 0))
    )


def _make_inner_equipment() -> Assembly:
    behind_robot = ROBOT_Y + 128
    robot_cable = make_hose(
        [(0, behind_robot, 170), (0, 650, 170), (0, 660, 30), (0, 705, 20)], 8, corrugation=1.5
    )
    return (
        repeat_grid(electrics.make_cable_duct(4), y=[195, 705])
        + place_parts(electrics.make_terminal_strip(), (-250, 265, 0), rz=180)
        + place_parts(electrics.make_sensor_hub(), (0, 265, 0), rz=180)
        + place_parts(stations.make_indexing_table(), (275, 330, 0))
        + place_parts(stations.make_bushing_magazine(), (280, 570, 0), rz=90)
        + place_parts(stations.make_linear_slide(), (-265, 470, 0), rz=90)
        + repeat_grid(make_part("robot_cable", robot_cable, BLACK_PLASTIC), [-14, 14])
    )
