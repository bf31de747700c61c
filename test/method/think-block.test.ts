import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseUnplannedReply, splitThinkBlock } from "../../src/method/think-block.ts";
import { SEEDED } from "./helpers.ts";

test.each([
  ["<think>\nHm.\n</think>\n\nRain.", "Hm.", "Rain."],
  ["Hm.</think>Rain.", "Hm.", "Rain."],
  ["先想一想。</think>下雨了。", "先想一想。", "下雨了。"],
  ["so I write about rain </think> Rain.", "so I write about rain", "Rain."],
  ["<think></think><think>Hm.</think>Rain.", "Hm.", "Rain."],
  ["<think>Hm.</think> And more.\n</think>\nRain.", "Hm. And more.", "Rain."],
  ["Try ```x\n</think>\n```\ny\n```", "Try ```x", "```\ny\n```"],
  ["Hm.</think>...and rain.", "Hm.", "...and rain."],
  ["Sure!\n<think>Hm.</think>Rain.", "Hm.", "Sure!\nRain."],
])("%j has the reasoning %j and the answer %j", (reply, reasoning, answer) => {
  expect(splitThinkBlock(reply)).toEqual({ reasoning, answer, unclosed: false });
});

test.each([
  "Qwen3 wraps its reasoning in <think> and </think> tags.",
  "Split at `</think>`, then trim.",
  'The tag "<think>" opens a block.',
  "She saw the tag: <think>. It blinked.",
  "It was *<think>* all along.",
  "他输入<think>，然后等待。",
  "最后一行是</think>。",
  "The log said:\n<think>I am alive</think>\nShe shut it.",
  "Use `plan</think>Story` as the format.",
  "It ends so:\n```xml\n</think>\n```\nDone.",
  "For example:\n```\n<think>\nHm.\n</think>\n```",
])("%j only mentions the tags", (reply) => {
  expect(splitThinkBlock(reply)).toEqual({ reasoning: "", answer: reply, unclosed: false });
});

test("no prefix of a reply has reasoning in its answer, with or without a prefill", async () => {
  const [reasoningText, answerText] = [fc.stringMatching(/^[a-m .\n"`]*$/), fc.stringMatching(/^[N-Z][N-Z .\n]*$/)];
  const property = fc.property(reasoningText, answerText, fc.boolean(), (reasoning, answer, isPrefilled) => {
    const prefill = isPrefilled ? "<think>\n" : "";
    const block = `${isPrefilled ? "" : "<think>"}${reasoning}</think>`;
    for (let length = 1; length < block.length; length++) {
      const draft = parseUnplannedReply(block.slice(0, length), true, prefill);
      expect(draft).toMatchObject({ answer: "", problem: "cut off before </think>" });
    }
    const expected = { plan: {}, reasoning: reasoning.trim(), answer: answer.trim(), cut: false };
    expect(parseUnplannedReply(block + answer, false, prefill)).toEqual(expected);
  });
  await fc.assert(property, SEEDED);
});

test("a reply that ends its turn without an answer is malformed", () => {
  expect(parseUnplannedReply("<think>Hm.", false).problem).toBe("</think> is missing");
  expect(parseUnplannedReply("<think>Hm.</think>\n", false).problem).toBe("no answer");
});
