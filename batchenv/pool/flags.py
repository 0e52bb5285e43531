"""The flags in the words that the caller and a worker exchange."""

# A word is ticket << FLAG_BITS | flags. A reply repeats the ticket of its request.
FLAG_BITS = 18
MESSAGE = 1  # a pickle goes with this word
STEP = 2  # request: take the actions in shared memory
SPIN = 4  # request: the cores are ours; spin a moment before sleeping
INFOS = 8  # request: send the infos with the reply
ENDING = 16  # request: write the ending too. Reply: it is written
NO_LAST_OB = 32  # reply: the env does not know its last observations
BROKEN = 64  # reply: the call failed, and the env needs a reset of every row
HOLD = 128  # request: the rows that are marked as held sit this step out
NO_INFOS = 256  # request: say if the infos of a step are all empty. Reply: they are
FATAL = 512  # reply: the env is itself a pool, and has no restarts left
FILLER = 1024  # request: the held rows take the step after all, and will be reset
FAILED = 2048  # reply: its message holds an exception
RETRY = 4096  # reply: a recorder could not write. Request: finish the call that met that
# Request: leave the resets that rows are owed for later. Reply: some rows are owed one.
PATIENT = OWES_RESETS = 8192
AS_FLOAT32, AS_FLOAT64 = 16384, 32768  # request: give the rows real actions in this dtype
LOGGED = 65536  # reply: there are records in the pipe of the worker's log
UNSEEN = 131072  # reply: some rows were given states whose observations are not known
