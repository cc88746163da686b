"""The page's prompt box, with each kind of model."""

import re
import shutil

import pytest
from playwright.async_api import expect

from fma_ray.gateway.proxy import wait_comments
from testkit.checkpoints import make_base, reference
from testkit.stack import eventually, instant, stack
from tests.browser.helpers import ask, assert_accessible, button, open_page, row

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

UNREAD_PIXELS = "box => box.scrollHeight - box.scrollTop - box.clientHeight"


def exactly(model, tokens):
    """Return a pattern for the model's greedy answer to the page's example."""
    return f"^{re.escape(reference(model, 'What is the capital of France?', tokens).text)}$"


async def test_real_models_of_each_kind_answer_and_a_broken_one_says_why(
    page, tmp_path, model_directory
):
    chat = make_base(tmp_path / "chat")
    plain = make_base(tmp_path / "plain", seed=1)
    (plain / "chat_template.jinja").unlink()
    broken = shutil.copytree(chat, tmp_path / "broken")
    (broken / "config.json").write_text('{"model_type": "llama",')
    # The page sends no temperature, so without these presets the models would sample.
    greedy = {"temperature": 0, "max_tokens": 8}
    only_eos = greedy | {"logit_bias": {"0": 100}}
    models = {
        "chat": {"model": str(chat), "presets": {"chats": greedy, "ends": only_eos}},
        "plain": {"model": str(plain), "presets": {"continues": greedy}},
        "minilm": model_directory("sentence-transformers/all-MiniLM-L6-v2"),
        "reranker": model_directory("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "sentiment": model_directory("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        "broken": str(broken),
    }
    facts, response = page.locator("#response-facts"), page.locator("#response")
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        await expect(page.locator(".traits")).to_contain_text(["embed", "rerank", "classify"])
        for model, field, remark, answer in [
            ("chats", "Prompt", "first token", exactly(chat, 8)),
            ("continues", "Prompt", "no chat template: text continuedfirst", exactly(plain, 64)),
            ("minilm", "Text to embed", "384 dimensions", r"^\[(-?0\.\d{4}, ){16}…\]$"),
            ("reranker", "Query", "total", r"^[\d.]+ Paris is the capital of France\..*Berlin"),
            ("sentiment", "Text to classify", "2 labels", r"^99[\d.]*% POSITIVE$"),
        ]:
            await page.get_by_label("Model to ask").select_option(model)
            await page.get_by_label(field, exact=True).press("Enter")
            await expect(facts).to_contain_text(re.compile(f"^{model}.*(total|failed)"))
            assert re.search(rf"warm startwaited [\d.]+ m?s{remark}", await facts.text_content())
            assert re.search(answer, await response.text_content())
        await ask(page, "ends")
        await expect(facts).to_contain_text(re.compile("^ends.*empty answertotal"))
        await expect(response).to_be_empty()
        await expect(page.locator("#requests .tokens").first).to_have_text(re.compile(r"^\d"))

        await button(page, "Wake broken").click()
        await expect(row(page, "broken")).to_contain_text(re.compile(r"config\.json.* JSON"))
        await button(page, "See its log").click()
        await expect(page.locator("#log")).to_be_focused()
        await expect(page.locator("#log")).to_contain_text("config.json")


async def test_a_model_of_unknown_kind_can_be_asked_for_anything(page, tmp_path):
    async with stack(tmp_path, {"own": instant()}) as server:
        await open_page(page, server)
        await page.get_by_label("Prompt", exact=True).fill("My own words")
        await page.get_by_label("What to ask for").select_option("rerank")
        await expect(page.get_by_label("Query")).to_have_value("My own words")
        await expect(page.get_by_label("Documents")).to_be_visible()
        await button(page, "Send").click()
        await expect(page.locator("#response")).to_contain_text("not what /v1/rerank should give")
        await expect(page.locator("#response")).to_contain_text('"served"')

        await page.get_by_label("What to ask for").select_option("transcribe")
        await expect(page.locator("textarea:visible")).to_have_count(0)
        audio = {"name": "hello.wav", "mimeType": "audio/wav", "buffer": b"the audio's bytes"}
        await page.get_by_label("Audio file").set_input_files(audio)
        await assert_accessible(page)
        await button(page, "Send").click()
        # The engine echoes what it was sent.
        await expect(page.locator("#response")).to_contain_text("/v1/audio/transcriptions")
        await expect(page.locator("#response")).to_contain_text("the audio's bytes")


async def test_a_long_reply_is_sent_once_followed_and_keeps_its_name(page, tmp_path, sharing):
    model = sharing.write_model(tmp_path / "a", "A line of a long answer. ")
    model["presets"] = {"long": {"chunks": 100_000, "interval_s": 0.02}}
    response, methods = page.locator("#response"), []
    page.on("request", lambda request: methods.append(request.method))

    async def grows():
        height = await response.evaluate("box => box.scrollHeight")
        await eventually(lambda: response.evaluate(f"box => box.scrollHeight > {height} + 40"))

    async with stack(tmp_path, {"a": model}) as server:
        await open_page(page, server)
        await page.get_by_label("Model to ask").select_option("long")
        await button(page, "Send").dblclick()
        await page.get_by_label("Prompt", exact=True).press("Enter")
        await page.get_by_label("Model to ask").select_option("a")
        await grows()
        assert await response.evaluate(UNREAD_PIXELS) <= 1
        await expect(page.locator("#response-facts .name")).to_have_text("long")

        await response.evaluate("box => box.scrollTop = 0")
        await grows()
        assert await response.evaluate("box => box.scrollTop") == 0

        await button(page, "Stop").click()
        await expect(page.locator("#response-facts")).to_contain_text("stopped")
        await expect(button(page, "Send")).to_be_focused()
        # This reply is complete before the second click.
        await button(page, "Send").dblclick(delay=150)
        await expect(page.locator("#response-facts")).to_contain_text("total")
        assert methods.count("POST") == 2


async def test_the_comments_of_a_waiting_stream_are_shown(page, tmp_path, monkeypatch):
    monkeypatch.setattr(wait_comments, "FIRST_COMMENT_S", 0.05)
    monkeypatch.setattr(wait_comments, "COMMENT_INTERVAL_S", 0.05)
    models = {
        "a": instant(args=f"--hold-start {tmp_path}/start"),
        "crashes": instant(args="--crash-in start"),
    }
    facts = page.locator("#response-facts")
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        await ask(page, "a")
        await expect(facts).to_contain_text(re.compile(r"waiting \d+ s: .*'a' .*starting"))
        (tmp_path / "start").touch()
        await expect(facts).to_contain_text(
            re.compile(r"^awarm startwaited [\d.]+ m?sempty answer")
        )
        await expect(page.locator(".comment")).to_have_count(0)

        await ask(page, "crashes")
        await expect(page.locator("#response")).to_contain_text("'crashes' failed to start")
        await expect(row(page, "crashes").locator("samp")).to_contain_text(
            "injected fault in start"
        )
        await expect(facts).to_contain_text("failed")
