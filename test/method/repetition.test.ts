// The texts are model-written.
import { readFileSync } from "node:fs";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { computeRedundancy, containsLoop } from "../../src/method/repetition.ts";
import { range } from "../../src/util/numbers.ts";
import { createRandom } from "../../src/util/random.ts";
import { SEEDED } from "./helpers.ts";

const STORY_REQUEST = "Write a story.";
const SENTENCES = [
  "The keeper climbed the stairs and lit the lamp again. ",
  "Nobody in the village had seen a ship since the spring. ",
  "Her letters lay unopened in a biscuit tin under the bed. ",
];
const PARAGRAPH = `${SENTENCES.join("")}\n\n`;
const CHORUS =
  "Haul away, the tide is turning, haul away for home\nLeave the lamp in the window burning, no more will I roam\n";
const createLine = (index: number) =>
  `Line${index} brings gull${index} and rope${index} to pier${index} at dusk${index}\n`;
const createVerse = (index: number) =>
  range(4, 4 * index)
    .map(createLine)
    .join("");
const joinLines = (count: number, format: (index: number) => string) => range(count, 1).map(format).join("\n");
function joinRandomly(count: number, choices: string[]) {
  const random = createRandom(1);
  return range(count)
    .map(() => choices[Math.floor(random() * choices.length)])
    .join("");
}

test.each([
  ["a sentence", SENTENCES[0].repeat(6)],
  ["a paragraph", PARAGRAPH.repeat(3)],
  ["a word", `It was ${"very ".repeat(40)}`],
  ["a sentence after a long story", range(40).map(createVerse).join("") + SENTENCES[0].repeat(6)],
  ["a sentence before a recovery", SENTENCES[0].repeat(6) + createVerse(0)],
  ["sentences in random order", joinRandomly(60, SENTENCES)],
  ["a numbered item", joinLines(12, (index) => `${index}. ${SENTENCES[0]}`)],
  ["a titled item", joinLines(12, (index) => `**Day ${index}:** ${SENTENCES[0]}`)],
  ["Chinese", "守塔人爬上楼梯，又一次点亮了灯。".repeat(8)],
  ["a numbered Chinese item", joinLines(12, (index) => `第${index}天：守塔人爬上楼梯，又一次点亮了灯。`)],
  ["Japanese", "灯台守は階段を上り、また明かりをつけた。".repeat(8)],
  ["Thai", "ผู้ดูแลประภาคารเดินขึ้นบันได".repeat(8)],
  ["part of a word", `No${"oh".repeat(120)}`],
  ["punctuation", `Stop${"!".repeat(240)}`],
  ["newlines", `The${"\n".repeat(240)}`],
  ["emoji", "🌊🐚 ".repeat(60)],
])("a loop on %s is detected", (_name, text) => {
  expect(containsLoop(text, STORY_REQUEST)).toBe(true);
});

test("phrases that recur with small variations are a loop in a story, and in a song only at the token limit", () => {
  const subjects = ["Mara", "He", "She", "Tom"];
  const text = joinLines(
    16,
    (i) => `${subjects[i % 4]} ${["nodded", "smiled", "sighed"][i % 3]}. ${SENTENCES[0]}${SENTENCES[1]}`,
  );
  const opening = `${subjects} nodded, smiled and sighed. `;
  expect(containsLoop(opening + text.slice(0, 900), STORY_REQUEST)).toBe(true);
  expect(containsLoop(opening + text.slice(0, 1400), "Write a song.")).toBe(false);
  expect(containsLoop(opening + text.slice(0, 1400), "Write a song.", true)).toBe(true);
});

const [A1, A2] = SENTENCES.map((sentence) => `${sentence}\n`);

test.each([
  [
    "a villanelle",
    [
      A1,
      createLine(0),
      A2,
      ...range(4, 1).map((i) => createLine(i) + createLine(-i) + [A2, A1][i % 2]),
      createLine(9),
      A1,
      A2,
    ].join(""),
  ],
  [
    "a pantoum",
    range(8)
      .map((i) => [2 * i, 2 * i + 2, 2 * i + 1, 2 * i + 3].map(createLine).join(""))
      .join("\n"),
  ],
  [
    "a chorus after each verse, doubled at the end",
    range(6)
      .map((i) => createVerse(i) + CHORUS)
      .join("\n") + CHORUS,
  ],
  ["a cumulative rhyme", joinLines(12, (count) => range(count).reverse().map(createLine).join(""))],
  [
    "a counting song",
    joinLines(
      50,
      (i) =>
        `${i} bottles of beer on the wall, ${i} bottles of beer, take one down and pass it around, ${i - 1} bottles of beer on the wall`,
    ),
  ],
  [
    "a list with a shared opening",
    joinLines(40, (i) => `${i}. I am grateful on this fine morning for the gift of thing${i}`),
  ],
  ["a table", `${"-".repeat(120)}\n${joinLines(30, (i) => `| ${i} | yes | yes | no |`)}`],
  ["coin flips", joinRandomly(100, ["heads, ", "tails, "])],
  [
    "a Chinese poem with a refrain",
    [..."春夏秋冬晨昏"]
      .map((season) => `${season}天的灯塔望着${season}天的海\n归来吧，归来吧，远方的船啊归来吧\n`)
      .join(""),
  ],
])("%s is no loop, whatever the prompt", (_name, text) => {
  expect(containsLoop(text, STORY_REQUEST, true)).toBe(false);
});

test.each([
  ["Write a sea shanty.", CHORUS, 4, 18],
  ["Write a football chant.", "Come on you reds, come on you reds! ", 16, 80],
  ["Write a mantra to say over and over.", "I am calm and I am here. ", 30, 100],
  ["Write “I will not talk in class” 100 times.", "I will not talk in class.\n", 100, 250],
  ["把“我会好好学习”写50遍。", "我会好好学习。", 50, 150],
  ["写一段加油口号。", "加油加油，永不放弃！", 20, 120],
])("%s allows some repetition, but not any amount", (instruction, line, allowedCount, excessiveCount) => {
  expect(containsLoop(line.repeat(allowedCount), STORY_REQUEST)).toBe(true);
  expect(containsLoop(line.repeat(allowedCount), instruction)).toBe(false);
  expect(containsLoop(line.repeat(excessiveCount), instruction)).toBe(true);
});

test("a requested repetition that runs into the token limit is a loop, unless its count is not reached", () => {
  const text = `${SENTENCES[0].repeat(20)}The kee`;
  expect(containsLoop(text, "Write a chant.")).toBe(false);
  expect(containsLoop(text, "Write a chant.", true)).toBe(true);
  expect(containsLoop(text, "Repeat this 500 times.", true)).toBe(false);
});

test.each(["Write a story. Do not repeat yourself.", "Write a story without repetition.", "写一个故事，不要重复。"])(
  "%s asks for no repetition",
  (instruction) => expect(containsLoop(PARAGRAPH.repeat(4), instruction)).toBe(true),
);

test.each([
  "Write a story about a man who repeats the same day.",
  "Write a story in which a cat dies 100 times.",
  "写一个关于咒语的故事。",
])("the subject of %j does not permit a loop", (instruction) => {
  expect(containsLoop(PARAGRAPH.repeat(18), instruction)).toBe(true);
});

test("a request for repetition may follow the subject", () => {
  expect(containsLoop("rain ".repeat(50), "Write a poem about rain that has the word 50 times.")).toBe(false);
});

test("code and tables may repeat, but not without limit", () => {
  const createBoard = (rowCount: number) => `\`\`\`js\n${"[0, 0, 0, 0, 0, 0, 0, 0],\n".repeat(rowCount)}`;
  const createTable = (width: number) => `| Plot |\n|${"-".repeat(width)}|\n| A storm |`;
  expect([8, 40].map((rowCount) => containsLoop(createBoard(rowCount), "Set up a board."))).toEqual([false, true]);
  expect([300, 3000].map((width) => containsLoop(createTable(width), "List the plots."))).toEqual([false, true]);
  expect(containsLoop(`${createTable(300)}\n${PARAGRAPH.repeat(3)}`, "List the plots.")).toBe(true);
});

test("no answer of the starter data is a loop", () => {
  const lines = readFileSync(new URL("../../data/starter/cold-start.jsonl", import.meta.url), "utf8")
    .trim()
    .split("\n");
  expect(lines.map((line) => JSON.parse(line).answer).filter((answer) => containsLoop(answer, "", true))).toEqual([]);
});

test("redundancy is the number of n-grams divided by the number of distinct ones", async () => {
  const units = fc.array(fc.constantFrom("a", "b", "c"), { minLength: 3, maxLength: 60 });
  const property = fc.property(units, (list) => {
    const trigrams = list.slice(2).map((_, index) => list.slice(index, index + 3).join(""));
    expect(computeRedundancy(list, 3)).toBe(trigrams.length / new Set(trigrams).size);
  });
  await fc.assert(property, SEEDED);
});
