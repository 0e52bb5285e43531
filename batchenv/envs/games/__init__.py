"""The compiled envs that come with batchenv."""

# Each id, after "native/", and where its class is.
CLASSES = {
    "CartPole-v1": "cartpole:CartPole",
    "Pendulum-v1": "pendulum:Pendulum",
    "Acrobot-v1": "acrobot:Acrobot",
    "MountainCar-v0": "mountain_car:MountainCar",
    "MountainCarContinuous-v0": "mountain_car:MountainCarContinuous",
    "Snake-v0": "snake:Snake",
    "Breakout-v0": "breakout:Breakout",
}
