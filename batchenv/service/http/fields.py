"""What each field of a request or a reply means, for ``/docs`` and the OpenAPI document."""

from __future__ import annotations

from batchenv.service.http.routes import Route

# By the name of a route's function, the fields that it reads from the query.
QUERY_FIELDS = {"observe": ["info"], "frame": ["row"]}

# A key is a field's name, or a route's function and a field's name where the meaning is its own.
_REQUEST_FIELDS = {
    "instance_id": "The id that the server returned when it made the instance.",
    "env_id": "The env to make, such as CartPole-v1.",
    "num": "The number of envs, or rows, in a batch. A batch takes act, observe and restart. "
    "Without num, the instance is one env, and takes reset and step.",
    "kwargs": "Arguments for the env. Only those that the server's --allow-arg names are taken.",
    "seed": "A whole number; row i gets seed + i. A batch also takes a list of seeds.",
    "reset seed": "A whole number that seeds the new episode.",
    "action": "One action of the action space: a number, a list or an object.",
    "act action": "A list with an action for each row. For a Dict space, an object of such lists.",
    "render": "If true, the server also saves the frame as a PNG in its own directory.",
    "info": "If true, the reply also has each row's info.",
    "mask": "A list with a boolean for each row. Only the rows that are true start new episodes.",
    "row": "The row of a batch whose frame is wanted. The default is 0.",
    "x": "The action to test, written as JSON.",
    "directory": "Where the monitor writes, as a path within the server's --root.",
    "force": "If true, an earlier monitor's files in the directory are deleted.",
    "resume": "If true, an earlier monitor's files are kept, and the new ones are added.",
    "video_callable": "A number n, to film every nth episode. By default nothing is filmed.",
    "training_dir": "The directory that a monitor was given.",
    "api_key": "A key for the service at the server's --upload-url, if there is one.",
    "algorithm_id": "A name for the algorithm, which is stored with the results.",
    "writeup": "Any text about the run, which is stored with the results.",
    "ignore_open_monitors": "If true, the upload goes ahead although a monitor is still writing.",
}
REPLY_FIELDS = {
    "instance_id": "The id of the new instance, which goes into the paths of its routes.",
    "all_envs": "An object with each instance's env_id under its id.",
    "observation": "What the env observes. A batch has one for each row.",
    "reward": "The reward of the last step. A batch has one for each row.",
    "done": "Whether the episode has ended, for any reason. The next call must then be reset.",
    "truncated": "Whether the episode was cut short, as by a time limit, and did not terminate.",
    "first": "For each row, whether its observation is the first of a new episode.",
    "last_observation": "For only the rows that are true in first, the last observation of the "
    "episode that has ended.",
    "info": "The env's info dict, or one for each row. From the routes of spaces, the space.",
    "render": "The name of the PNG that was saved, or why none was.",
    "action": "A random action.",
    "member": "Whether the value belongs to the space.",
    "num": "The number of rows.",
    "ob_space": "The observation space, with nothing left out.",
    "ac_space": "The action space, with nothing left out.",
    "frame": "The picture as an array, in the binary encoding only.",
    "instances": "For each instance, its id, env_id, num, counts, recent returns, info and videos.",
    "uploads": "For each upload, its directory, algorithm_id, writeup and archive.",
    "has_token": "Whether the request came with a token.",
    "message": "In an error, what went wrong.",
    "rows": "In an error about actions, the rows whose actions were refused.",
}


def meaning_of(route: Route, field: str) -> str:
    return _REQUEST_FIELDS.get(f"{route.handle.__name__} {field}") or _REQUEST_FIELDS[field]
