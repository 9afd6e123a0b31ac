from tests.engines.fronted import FrontedCases


class TestGateway(FrontedCases):
    engine = "sglang"
