import gymnasium

import batchenv
from tests.needs import need


def test_torchrl_collects_from_a_twin_what_it_does_from_gymnasium():
    need("torchrl")
    import torch
    from tensordict.nn import TensorDictModule
    from torchrl.envs import GymWrapper

    def rollout(vector):
        envs = GymWrapper(vector)
        envs.set_seed(0)
        policy = TensorDictModule(lambda ob: torch.ones(3, 3), ["observation"], ["action"])
        steps = envs.rollout(80, policy, break_when_any_done=False)
        envs.close()
        return steps

    ours = rollout(batchenv.ToGymnasiumVectorEnv(batchenv.make("Hopper-v5", 3, accelerate=True)))
    theirs = rollout(
        gymnasium.vector.SyncVectorEnv(
            [lambda: gymnasium.make("Hopper-v5")] * 3, autoreset_mode="SameStep"
        )
    )
    assert theirs["next", "terminated"].any()
    for key in ["observation", *(("next", x) for x in ("observation", "reward", "terminated"))]:
        assert torch.equal(ours[key], theirs[key]), key
