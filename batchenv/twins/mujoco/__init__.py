"""The twins of Gymnasium's MuJoCo tasks."""
