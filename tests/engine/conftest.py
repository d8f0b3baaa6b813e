from tests.support import connect, other, patient, proxy, quick, stock  # noqa: F401
