"""`AsyncGRPOTrainer` pickles its reward for a process of its own, which should not have to import a test."""


def first_token(completion_ids, **_):
    return [ids[0] / 320 for ids in completion_ids]
