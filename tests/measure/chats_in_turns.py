"""Three chats take turns through the API, and a request for a title follows each turn.

For each turn it gives the share of that chat's previous prompt which was not read again.

    python -m tests.measure.chats_in_turns
"""

import argparse
import time

import openai

from draftlight_backend.requests import LoadOptions
from tests.support.serving import serving

ROLES = ["a patient chemistry tutor", "a travel agent for rail journeys", "a strict reviewer of Python code"]
OPENINGS = ["Why does ice float?", "How do I get from Lyon to Turin?", "Is a bare except ever fine?"]
FOLLOW_UPS = ["Say more about that.", "Give me an example.", "What is the commonest mistake?"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--draft-model")
    flags = parser.parse_args()
    with serving(LoadOptions(flags.model, flags.draft_model), speculation={}) as app:
        app.worker.wait_until_loaded()
        client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="unused")

        def ask(messages, limit):
            return client.chat.completions.create(
                model="default", messages=messages, max_tokens=limit, temperature=0, reasoning_effort="none"
            )

        chats = [[{"role": "system", "content": f"You are {role}."}] for role in ROLES]
        before, shares = {}, []
        for turn in range(1 + len(FOLLOW_UPS)):
            for number, chat in enumerate(chats):
                chat.append({"role": "user", "content": [OPENINGS[number], *FOLLOW_UPS][turn]})
                began = time.perf_counter()
                reply = ask(chat, 48)
                chat.append({"role": "assistant", "content": reply.choices[0].message.content})
                cached = reply.usage.prompt_tokens_details.cached_tokens
                length = reply.usage.prompt_tokens
                if turn:
                    shares.append(min(cached / before[number], 1))
                    print(
                        f"chat {number + 1}, turn {turn + 1}: {cached} of {length} cached, "
                        f"{shares[-1]:.0%} of the previous prompt, {time.perf_counter() - began:.1f} s"
                    )
                before[number] = length
                transcript = "\n".join(message["content"] for message in chat[1:])
                ask([{"role": "user", "content": f"Give this chat a title of three words.\n{transcript}"}], 8)
        print(f"The least share of a previous prompt that was reused is {min(shares):.0%}.")


if __name__ == "__main__":
    main()
