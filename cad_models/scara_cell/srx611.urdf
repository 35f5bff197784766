<?xml version="1.0"?>
<robot name="srx611">
  <link name="base">
    <visual>
      <geometry>
        <mesh filename="srx611/base.glb" />
      </geometry>
    </visual>
  </link>
  <link name="inner_arm">
    <visual>
      <geometry>
        <mesh filename="srx611/inner_arm.glb" />
      </geometry>
    </visual>
  </link>
  <link name="outer_arm">
    <visual>
      <geometry>
        <mesh filename="srx611/outer_arm.glb" />
      </geometry>
    </visual>
  </link>
  <link name="quill">
    <visual>
      <geometry>
        <mesh filename="srx611/quill.glb" />
      </geometry>
    </visual>
  </link>
  <link name="gripper">
    <visual>
      <geometry>
        <mesh filename="srx611/gripper.glb" />
      </geometry>
    </visual>
  </link>
  <link name="left_finger">
    <visual>
      <geometry>
        <mesh filename="srx611/left_finger.glb" />
      </geometry>
    </visual>
  </link>
  <link name="right_finger">
    <visual>
      <geometry>
        <mesh filename="srx611/right_finger.glb" />
      </geometry>
    </visual>
  </link>
  <joint name="axis_1" type="revolute">
    <parent link="base" />
    <child link="inner_arm" />
    <origin xyz="0 0 0.28" rpy="0 0 0" />
    <axis xyz="0 0 1" />
    <limit lower="-1.91986218" upper="1.91986218" velocity="6.28318531" effort="100" />
  </joint>
  <joint name="axis_2" type="revolute">
    <parent link="inner_arm" />
    <child link="outer_arm" />
    <origin xyz="0.35 0 0.076" rpy="0 0 0" />
    <axis xyz="0 0 1" />
    <limit lower="-2.61799388" upper="2.61799388" velocity="10.4719755" effort="100" />
  </joint>
  <joint name="axis_z" type="prismatic">
    <parent link="outer_arm" />
    <child link="quill" />
    <origin xyz="0.25 0 -0.04" rpy="0 0 0" />
    <axis xyz="0 0 -1" />
    <limit lower="0" upper="0.15" velocity="0.77" effort="100" />
  </joint>
  <joint name="axis_r" type="revolute">
    <parent link="quill" />
    <child link="gripper" />
    <origin xyz="0 0 0" rpy="0 0 0" />
    <axis xyz="0 0 1" />
    <limit lower="-6.28318531" upper="6.28318531" velocity="20.0712864" effort="100" />
  </joint>
  <joint name="finger_left" type="prismatic">
    <parent link="gripper" />
    <child link="left_finger" />
    <origin xyz="0 0.014 -0.07" rpy="0 0 0" />
    <axis xyz="0 1 0" />
    <limit lower="0" upper="0.005" velocity="0.1" effort="100" />
  </joint>
  <joint name="finger_right" type="prismatic">
    <parent link="gripper" />
    <child link="right_finger" />
    <origin xyz="0 -0.014 -0.07" rpy="0 0 0" />
    <axis xyz="0 -1 0" />
    <limit lower="0" upper="0.005" velocity="0.1" effort="100" />
    <mimic joint="finger_left" multiplier="1" offset="0" />
  </joint>
</robot>
