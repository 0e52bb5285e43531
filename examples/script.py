import sys

sys.path.append("/work/main")
import runpy

runpy.run_path("/work/main/examples/mujoco_twin.py", run_name="__main__")
