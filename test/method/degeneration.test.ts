import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { detectDegeneration } from "../../src/method/degeneration.ts";
import { diversityReward } from "../../src/method/reward.ts";
import { createSample, DEFAULT_REWARD, WORKED_EXAMPLES } from "./helpers.ts";

const INSTRUCTION = "Write a story about the rain.";
const ENGLISH = [
  "The rain had stopped by the time she found the key, and the house smelled of wet wool and of her father's pipe.",
  "He counted the drops on the window until the train came, then left his umbrella on the bench for someone else.",
  "When the river rose, the goats climbed onto the chapel roof and refused to come down for the rest of the summer.",
];
const FRENCH = [
  "La pluie avait cessé quand elle trouva la clé, et la maison sentait la laine mouillée et le tabac de son père.",
  "Il comptait les gouttes sur la vitre en attendant le train, puis il laissa son parapluie sur un banc de la gare.",
  "Quand la rivière monta, les chèvres grimpèrent sur le toit de la chapelle et ne voulurent pas en descendre.",
];
const CHINESE = "雨停的时候，她在门口找到了那把钥匙，屋里还是父亲的烟草味，她就一个人坐到了天亮。";
const classifyAmongProse = (answer: string, instruction = INSTRUCTION) =>
  detectDegeneration(instruction, [...ENGLISH, answer]).at(-1);

test("a real vocabulary's random tokens are gibberish, beside English and beside French", () => {
  const classifyInGroup = (ask, prose) =>
    WORKED_EXAMPLES.randomTokens.filter((noise) => detectDegeneration(ask, [...prose, noise])[3]).length;
  expect(classifyInGroup(INSTRUCTION, ENGLISH)).toBe(WORKED_EXAMPLES.randomTokens.length);
  expect(classifyInGroup("Écris une histoire sur la pluie.", FRENCH)).toBe(WORKED_EXAMPLES.randomTokens.length);
});

test("another language is degenerate only if it was not asked for", () => {
  expect([FRENCH[0], CHINESE].map((answer) => classifyAmongProse(answer))).toEqual([
    "other language",
    "other language",
  ]);
  expect(classifyAmongProse(FRENCH[0], "Write a story in French.")).toBeUndefined();
  expect(classifyAmongProse(CHINESE, "Write a story in Chinese.")).toBeUndefined();
  expect(classifyAmongProse(FRENCH[0], "Écris une histoire sur la pluie.")).toBeUndefined();
  expect(detectDegeneration("Write as a Parisian would.", FRENCH)).toEqual([undefined, undefined, undefined]);
});

test("loops and near-empty replies are degenerate", () => {
  expect(classifyAmongProse("and the rain fell ".repeat(6))).toBe("loop");
  expect(classifyAmongProse("好".repeat(40), "写一个故事")).toBe("loop");
  expect(["Ok.", "", "..."].map((answer) => classifyAmongProse(answer))).toEqual(Array(3).fill("near-empty"));
});

test.each([
  ["a haiku", "cold rain, tin roof\none moth circles\nlamplight"],
  ["a list", "1. Wet boots\n2. Grey gutters\n3. Steaming tea\n4. Lost umbrellas\n5. Late buses\n6. Snails everywhere"],
  ["a refrain", `${ENGLISH[0]}\nLet it rain, let it rain.\n${ENGLISH[1]}\nLet it rain, let it rain.`],
])("%s among prose is not degenerate", (_name, answer) => {
  expect(classifyAmongProse(answer)).toBeUndefined();
});

test("classical verse, and one-word answers to a prompt that wants one, are not degenerate", () => {
  const verse = "孤舟夜泊寒江雨，远寺钟声入客眠。渔火两三风未定，芦花满岸月如烟。";
  expect(detectDegeneration("写雨", [CHINESE, CHINESE, CHINESE, verse])[3]).toBeUndefined();
  expect(detectDegeneration("Name a colour.", ["Teal", "Ochre", "Burnt sienna"]).filter(Boolean)).toEqual([]);
});

test("none of the starter set's answers is degenerate beside the others to its prompt", () => {
  const lines = readFileSync(new URL("../../data/starter/cold-start.jsonl", import.meta.url), "utf8").trim();
  const groups = new Map<string, string[]>();
  for (const { instruction, answer } of lines.split("\n").map((line) => JSON.parse(line))) {
    groups.set(instruction, [...(groups.get(instruction) ?? []), answer]);
  }
  const flagged = [...groups].flatMap(([ask, answers]) =>
    detectDegeneration(ask, answers).flatMap((kinds, i) => (kinds ? [[kinds, ask, answers[i]]] : [])),
  );
  expect(flagged).toEqual([]);
});

test("a good story ranks above degenerate text, even where the scorer prefers the latter", () => {
  const kinds = [WORKED_EXAMPLES.randomTokens[0], "Ok.", "", CHINESE, FRENCH[0]].map((answer) =>
    createSample(answer, 14),
  );
  const samples = [createSample(ENGLISH[0], 12), ...kinds];
  const [story, ...rest] = diversityReward(
    { prompt: { instruction: INSTRUCTION }, samples, broken: [] },
    DEFAULT_REWARD,
  );
  expect(story.reward).toBeCloseTo(30);
  expect(rest.map(({ reward, diversity }) => [reward, diversity])).toEqual(kinds.map(() => [expect.closeTo(14), 0]));
});
