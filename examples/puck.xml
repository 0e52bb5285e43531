<mujoco model="puck">
  <option timestep="0.01"/>
  <worldbody>
    <light pos="0 0 3"/>
    <camera name="above" pos="0 0 2.8"/>
    <geom name="floor" type="plane" size="1.1 1.1 0.1" rgba="0.9 0.9 0.9 1" contype="0" conaffinity="0"/>
    <geom name="pillar" type="sphere" pos="0.3 0.75 0.06" size="0.15" rgba="0.4 0.4 0.4 1"/>
    <site name="goal" pos="0 0 0.06" size="0.05" rgba="0 0.7 0 1"/>
    <body name="puck" pos="0 0 0.06">
      <joint name="x" type="slide" axis="1 0 0" range="-1 1" damping="1"/>
      <joint name="y" type="slide" axis="0 1 0" range="-1 1" damping="1"/>
      <geom type="sphere" size="0.06" mass="0.5" rgba="0.8 0.2 0.2 1"/>
      <site name="skin" size="0.07" rgba="0 0 0 0"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="3" ctrlrange="-1 1"/>
    <motor joint="y" gear="3" ctrlrange="-1 1"/>
  </actuator>
  <sensor>
    <touch name="touch" site="skin"/>
  </sensor>
</mujoco>
