"""Positions in the cell, in millimetres. The work position is above the origin."""

TABLE_TOP_Z = 700
BELT_TOP_Z = 800
# The conveyor circuit is centred on the robot.
ROBOT_Y = 450
ROBOT_Z = 800
# Just above the cubes. Within the arm's reach nothing static may be this tall.
LOWEST_FINGERTIP_Z = 852
