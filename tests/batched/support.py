import asyncio


def now():
    return asyncio.get_running_loop().time()


def outcomes(function, inputs):
    """Each caller's result or error. They all call at once."""
    return asyncio.gather(*map(function, inputs), return_exceptions=True)


async def arrive(function, per_second, seconds, first=0):
    """Start callers at a steady pace, however the earlier ones fare. Gives their tasks."""
    began, tasks = now(), []
    for number in range(int(per_second * seconds)):
        if (early := began + number / per_second - now()) > 0:
            await asyncio.sleep(early)
        tasks.append(asyncio.ensure_future(function(first + number)))
    return tasks


class Doubler:
    """An async function that records its calls. `seconds` and `fault` are functions of the inputs."""

    def __init__(self, seconds=lambda inputs: 0.1, fault=lambda inputs: None):
        self.seconds, self.fault, self.calls = seconds, fault, []

    async def __call__(self, inputs):
        self.calls.append(list(inputs))
        error = self.fault(inputs)
        await asyncio.sleep(self.seconds(inputs))
        if error is not None:
            raise error
        return [2 * each for each in inputs]

    @property
    def sent(self):
        return [each for call in self.calls for each in call]
