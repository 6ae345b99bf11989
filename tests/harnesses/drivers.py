"""drivers.py HARNESS IMAGE CHECK FIXES: try each fix through a library's own Docker support, and write scores.json.

Nothing here knows of Governor.
"""

import asyncio
import json
import sys
from pathlib import Path


def inspect(image, check, fixes):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import Score, accuracy, scorer
    from inspect_ai.solver import solver
    from inspect_ai.util import sandbox

    @solver
    def apply_fix():
        async def solve(state, generate):
            await sandbox().write_file("/tmp/fix", state.input_text)
            assert await sandbox().read_file("/tmp/fix") == state.input_text
            result = await sandbox().exec(["sh", "/tmp/fix"], timeout=120)
            assert result.success, result.stderr
            return state

        return solve

    @scorer(metrics=[accuracy()])
    def checked():
        async def score(state, target):
            return Score(value=(await sandbox().exec(["sh", "-c", check])).success)

        return score

    samples = [Sample(fix, id=name) for name, fix in fixes.items()]
    task = Task(samples, solver=apply_fix(), scorer=checked(), sandbox=("docker", str(Path("compose.yaml").resolve())))
    [log] = eval(task, model="mockllm/model", display="plain")
    assert log.status == "success", log.error
    return {sample.id: sample.scores["checked"].value for sample in log.samples}


def mini_swe_agent(image, check, fixes):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.docker import DockerEnvironment
    from minisweagent.models.test_models import DeterministicModel, make_output

    def score(fix):
        commands = (fix, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
        model = DeterministicModel(outputs=[make_output("Next.", [{"command": command}]) for command in commands])
        environment = DockerEnvironment(image=image, cwd="/testbed")
        agent = DefaultAgent(model, environment, **get_config_from_spec("default")["agent"])
        assert agent.run("Mend add.")["exit_status"] == "Submitted"
        return environment.execute({"command": check})["returncode"] == 0

    return {name: score(fix) for name, fix in fixes.items()}


def swe_rex(image, check, fixes):
    from swerex.deployment.docker import DockerDeployment
    from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest

    async def score(fix):
        deployment = DockerDeployment(image=image)
        await deployment.start()
        try:
            await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=60))
            await deployment.runtime.run_in_session(BashAction(command=fix))
            result = await deployment.runtime.execute(Command(command=check, shell=True, cwd="/testbed"))
            return result.exit_code == 0
        finally:
            await deployment.stop()

    return {name: asyncio.run(score(fix)) for name, fix in fixes.items()}


if __name__ == "__main__":
    harness, image, check, fixes = sys.argv[1:]
    driver = {"inspect": inspect, "mini_swe_agent": mini_swe_agent, "swe_rex": swe_rex}[harness]
    Path("scores.json").write_text(json.dumps(driver(image, check, json.loads(fixes))))
