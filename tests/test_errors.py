import json
import pickle

import kcache


def test_errors_survive_pickling():
    refusal = pickle.loads(pickle.dumps(kcache.ApiError("no", status=403)))
    assert (str(refusal), refusal.status, json.loads(refusal.body)["code"]) == ("no", 403, 403)
    assert pickle.loads(pickle.dumps(kcache.SelectorError("bad", "a b", 2))).position == 2
