import { expect, test } from "vitest";
import { extractAnswer, selectAnswers } from "../../src/method/answers.ts";

test.each([
  ["\n<think>\n<goal>a plan</goal>\n</think>\n\nRain.", "Rain."],
  ["reasoning</think>Rain.", "Rain."],
  ['I will say "rain"</think>\nRain.', "Rain."],
  ["<think>a</think><answer>\nRain.\n</answer>", "Rain."],
  ["<think>never closed", ""],
  ["Cafe\u0301，\ud800", "Caf\u00e9，\ufffd"],
])("the answer in %j is %j", (response, expected) => {
  expect(extractAnswer(response)).toBe(expected);
});

test.each(["<", "  An indented poem\n", "Close it with `</think>`.", "It wrote <think>hm</think> and stopped."])(
  "%j is unchanged",
  (response) => expect(extractAnswer(response)).toBe(response),
);

test("malformed and empty drafts are left out", () => {
  const drafts = ["a ", { answer: "b" }, { answer: "c", problem: "loop" }, { problem: "filtered" }, " ", "<think>d"];
  expect(selectAnswers(drafts)).toEqual(["a", "b"]);
});
