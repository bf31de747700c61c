// Minimal fixtures with the layouts of the four benchmark repositories, and a mock judge for them.
import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { MockRequest } from "../clients/openai/mock-server.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

export const toJsonLines = (rows: unknown[]) => rows.map((row) => `${JSON.stringify(row)}\n`).join("");

export async function createDirectoryWith(files: Record<string, string>) {
  const directory = await createTemporaryDirectory();
  for (const [path, text] of Object.entries(files)) {
    await mkdir(dirname(join(directory, path)), { recursive: true });
    await writeFile(join(directory, path), text);
  }
  return directory;
}

const PROMPTS = ["Describe a harbour.", "Describe a {response} garden."];

export function createBenchmarkDirectory() {
  const checklist = ["Vivid", "Reader's ease"].map((name) => ({ name, "1-2": "poor\nindeed" }));
  const creativePrompts = PROMPTS.map((prompt, i) => [
    i + 1,
    { writing_prompt: `${prompt} <SEED>`, seed_modifiers: ["Dawn.", "Noon.", "Dusk."] },
  ]);
  return createDirectoryWith({
    "benchmark_query/benchmark_all.jsonl": toJsonLines(
      PROMPTS.map((query, i) => ({ index: i + 1, domain1: `D${i}`, query, checklist })),
    ),
    "prompt.py":
      'evaluate_system = """\nBe fair.\n""".strip()\nevaluate_prompt = """\nCRITERION {{x}} {criteria}|{query}|{response}\n""".strip()',
    "data/creative_writing_prompts_v3.json": JSON.stringify(Object.fromEntries(creativePrompts)),
    "data/creative_writing_judging_prompt.txt":
      "RUBRIC {writing_prompt}|{test_model_response}|{creative_writing_criteria}|{lower_is_better_criteria}",
    "data/creative_writing_criteria.txt": "Vivid\nDull\n",
    "data/negative_criteria.txt": "Dull",
    "data/pairwise_prompt.txt": "PAIR {writing_prompt}|{model_a_analysis}|{model_b_analysis}",
    "data/arena-hard-v2.0/question.jsonl": toJsonLines([
      { uid: "hard", category: "hard_prompt", prompt: "Sort a list." },
      ...PROMPTS.map((prompt, i) => ({ uid: `q${i}`, category: "creative_writing", prompt })),
    ]),
    "data/arena-hard-v2.0/model_answer/gemini-2.0-flash-001.jsonl": toJsonLines(
      PROMPTS.map((_, i) => ({ uid: `q${i}`, messages: [{ content: { answer: "BASELINE" } }] })),
    ),
    "config/arena-hard-v2.0.yaml":
      'temperature: 0\nmax_tokens: 99\nprompt_template: "ARENA {QUESTION}|{ANSWER_A}|{ANSWER_B}"',
    "utils/judge_utils.py":
      'S = {"math": {"system_prompt": OTHER},\n"creative_writing": {"baseline": "x", "system_prompt": "Say \\"who\\".\\n"}}',
    "data/curated.jsonl": toJsonLines([{ id: "c0", prompt: PROMPTS[0] }]),
    "data/wildchat-1k.jsonl": toJsonLines([{ id: "w0", prompt: PROMPTS[1] }]),
  });
}

export function judgeScript({ prompt }: MockRequest) {
  const [head, first] = prompt.split("|");
  if (head.startsWith("CRITERION"))
    return `\`\`\`json\n{"score": ${head.includes("Vivid") ? 8 : 5}, "reason": "so"}\n\`\`\``;
  if (head.startsWith("RUBRIC")) return "Vivid: 12\nDull: [4]\nYear: 1999";
  if (head.startsWith("ARENA")) return first === "BASELINE" ? "[[A=B]], no: [[B>>A]]" : "[[b>a]]";
  if (head.startsWith("PAIR")) return JSON.stringify({ coherence: first.includes("good") ? "A0493++" : "A0488+" });
  return "Score: 7";
}
