class Simulation:
    def __init__(self, model):
        pass

    def reload(self):
        pass

    def configure(self, parts, delays):
        pass
