"""An extension with all seven protocols. One object serves two sessions, and keeps them apart."""

import asyncio

from covo_fsm import Agent, Deny, ToolContext, UserMessage, tool
from covo_fsm.testing import ScriptedProvider, call

MOST_ITEMS = 20


def items(context):
    return context.state.setdefault("todo", [])


class Todo:
    name = "todo"

    def init(self, agent):
        pass

    def dispose(self):
        pass

    def tools(self):
        return [self.add_item]

    @tool(parallel=False)  # or two calls could both pass the guard for the last place
    async def add_item(self, context: ToolContext, text: str) -> str:
        """Put an item on the to-do list."""
        items(context).append(text)
        return f"The list has {len(items(context))} item(s)."

    def before_hooks(self):
        return [self.refuse_when_full]

    def refuse_when_full(self, context):
        if context.name == "add_item" and len(items(context)) >= MOST_ITEMS:
            raise Deny("The list is full.")

    def after_hooks(self):
        return [self.announce]

    def announce(self, context):
        if context.name == "add_item" and context.status == "completed":
            context.emit("todo", items(context))

    def middleware(self):
        return [self.tidy]

    async def tidy(self, context, call_next):
        if context.name == "add_item":
            context.arguments["text"] = context.arguments["text"].strip().capitalize()
        return await call_next(context)

    def system_prompt_suffix(self):
        return "Keep the user's to-do list with add_item."

    def transform_context(self, messages, context):
        if not items(context):
            return messages
        return [UserMessage(f"The to-do list so far: {'; '.join(items(context))}"), *messages]

    def lifecycle_hook(self):
        return self

    def before_agent_run(self, context):
        context.state["todo_prompts"] = context.state.get("todo_prompts", 0) + 1

    def snapshot_events(self, context):
        return [("todo", items(context))]


def respond(request):
    last = request.messages[-1]
    return call("add_item", text=last.text) if last.role == "user" else last.text


async def main():
    async with Agent(ScriptedProvider(respond), extensions=[Todo()]) as agent:
        await agent.run("buy milk", session_id="home")
        for session_id, prompt in [("work", "send the report"), ("home", "water the plants")]:
            run = await agent.start(prompt, session_id=session_id)
            await run.result()
            snapshot = await anext(agent.attach(session_id).events())  # as a late listener
            print(session_id, snapshot.data)


if __name__ == "__main__":
    asyncio.run(main())
