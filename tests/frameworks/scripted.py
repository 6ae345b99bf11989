"""For each framework, a model that calls tools from a script. Each imports its framework only when it is called."""


def for_inspect(*calls):
    """Each call is a tool's name and its arguments. The answer is the last tool's reply."""
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    def reply(messages, *_):
        step = sum(message.role == "assistant" for message in messages)
        if step < len(calls):
            output = ModelOutput.for_tool_call("mockllm/model", *calls[step])
        else:
            output = ModelOutput.from_content("mockllm/model", messages[-1].text)
        output.usage = ModelUsage()  # Without it the mock counts tokens, and downloads a vocabulary for that.
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def for_deepagents(*calls):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    steps = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call-{number}"}])
        for number, (name, arguments) in enumerate(calls)
    ]
    return Scripted(messages=iter([*steps, AIMessage("Done.")]))


def for_pydantic_ai(*commands):
    """It calls the tool `bash` with each command. The answer is the last reply."""
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def reply(messages, _):
        step = len(messages) // 2
        if step < len(commands):
            return ModelResponse([ToolCallPart("bash", {"command": commands[step]})])
        return ModelResponse([TextPart(messages[-1].parts[0].model_response_str())])

    return FunctionModel(reply)


def for_mini_swe_agent(*commands):
    """After the commands, it submits."""
    from minisweagent.models.test_models import DeterministicModel, make_output

    steps = [*commands, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff 2>/dev/null; true"]
    return DeterministicModel(outputs=[make_output("", [{"command": step}], cost=0) for step in steps])
