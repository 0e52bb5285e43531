"""The envs that come with batchenv."""
