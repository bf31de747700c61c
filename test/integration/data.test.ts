import { execFile } from "node:child_process";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { stringify } from "yaml";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { tokenizeWords } from "../../src/method/text.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { readJsonlRows } from "../synthesis/helpers.ts";
import { getTinyTask } from "../tiny-task.ts";
import { exportSmolGguf, startLlamaServer } from "./llama-server.ts";

/** A complete row, which needs no teacher. */
const WHOLE = ["Describe fog.", "It came in grey.", "Keep it short.", "Calm a reader", "Fog at dawn"];
const STORIES = {
  "Write a slogan for a bakery.": "Warm bread, before the town wakes.",
  "Write one line about the sea.": "The sea keeps every coin we throw.",
  "Write a toast for a friend.": "To Ana, who always brings a second umbrella.",
};

test("one run goes from a raw CSV to a trained model, with llama.cpp as the teacher", async () => {
  const server = await startLlamaServer(await exportSmolGguf(), ["-np", "1"]);
  onTestFinished(server.close);
  const rows = Object.entries(STORIES).map((cells) => `${cells.join(";")};;;\r\n`);
  const head = "\ufeffMy writing;;;;\r\nPrompt;Story;Reasoning;goal;info\r\n";
  const directory = createTestDirectory({
    "stories.csv": `${head}${rows.join("")};;;;\r\n${rows[0]}${WHOLE.join(";")}\r\n`,
  });
  const config = {
    model: (await getTinyTask()).model,
    device: "cpu",
    format: { aspects: DEFAULT_ASPECTS.slice(0, 2) },
    // This small teacher rarely stops by itself, so it is stopped after one paragraph. Its replies vary by CPU.
    data: {
      sources: "stories.csv",
      teacher: { url: server.url, extraBody: { stop: ["\n\n"] } },
      maxTokens: 128,
      attempts: 3,
    },
    sft: { steps: 6, batchSize: 4, learningRate: 5e-3 },
  };
  await writeFile(join(directory, "mine.yaml"), stringify(config));
  async function runRecipe() {
    const main = join(import.meta.dirname, "../../src/cli/main.ts");
    const { stdout } = await promisify(execFile)(process.execPath, [main, "run", "mine.yaml", "--json"], {
      cwd: directory,
    });
    return JSON.parse(stdout);
  }

  const result = await runRecipe();
  const built = readJsonlRows(join(result.output, "data/cold-start.jsonl"));
  const setAside = readJsonlRows(join(result.output, "data/set-aside.jsonl"));
  expect(setAside.filter(({ cause }) => cause !== "rejected")).toMatchObject([{ line: 7, cause: "copies" }]);
  expect(built.length + setAside.length).toBe(5);
  const taughtRows = built.filter(({ instruction }) => instruction in STORIES);
  expect(taughtRows.length, "rows for which the teacher's replies were accepted").toBeGreaterThan(0);
  const [, ...replies] = readJsonlRows(join(result.output, "data/replies.jsonl"));
  for (const { reasoning } of taughtRows) expect(replies.some(({ text }) => text.includes(reasoning))).toBe(true);
  expect(built.map(({ instruction }) => instruction)).toContain(WHOLE[0]);
  for (const { instruction, plan, reasoning, answer } of built) {
    expect(answer).toBe(STORIES[instruction] ?? WHOLE[1]);
    expect(Object.keys(plan)).toEqual(["goal", "info"]);
    expect(tokenizeWords(reasoning).length).toBeGreaterThan(1);
  }
  const losses = readJsonlRows(join(result.output, "sft/metrics.jsonl")).flatMap(({ loss }) => loss ?? []);
  expect(losses.at(-1)).toBeLessThan(losses[0]);

  await server.close();
  expect(await runRecipe()).toEqual(result);
}, 600_000);
