"""The flags in the integers, called *words*, that the caller and a worker exchange."""

# A word is ticket << FLAG_BITS | flags. A reply repeats the ticket of its request.
FLAG_BITS = 18
MESSAGE = 1  # a pickled message accompanies this word
STEP = 2  # request: step with the actions in shared memory
SPIN = 4  # request: the cores are free, so spin for a moment before sleeping
INFOS = 8  # request: send the infos with the reply
ENDING = 16  # request: also write the result of `ending()`. Reply: it has been written
NO_LAST_OB = 32  # reply: the env does not know its final observations
BROKEN = 64  # reply: the call failed, and the env needs a reset of every row
HOLD = 128  # request: the rows that are marked as held skip this step
NO_INFOS = 256  # request: report whether the step's infos are all empty. Reply: they are
FATAL = 512  # reply: the env is itself a pool, and has no restarts left
DUMMY = 1024  # request: the held rows take a dummy step, and will be reset
FAILED = 2048  # reply: its message holds an exception
RETRY = 4096  # reply: a recorder could not write. Request: finish the call that this interrupted
NO_AUTORESET = 8192  # request: a row whose episode ends waits for its reset
AS_FLOAT32, AS_FLOAT64 = 16384, 32768  # request: the continuous actions have this dtype
LOGGED = 65536  # reply: there are records to read in the worker's log pipe
UNKNOWN_OB = 131072  # reply: some rows' observations are unknown after `set_state`
