import { appendFile, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createCompletion } from "../../src/clients/text-model.ts";
import { write, writeAll } from "../../src/index.ts";
import { acquireExclusiveLock } from "../../src/util/lock.ts";
import { parseOptions } from "../../src/write/chat-strategy.ts";
import { createErrorResponse, type MockRequest, setUpMockServer } from "../clients/openai/mock-server.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

const createPhrase = (seed: number | string) => `one${seed} two${seed} three${seed} four${seed}`;

describe("a chat API", () => {
  const createChatScript =
    (maxOptionCount: number) =>
    ({ prompt, index }: MockRequest) => {
      const count = Math.min(maxOptionCount, Number(prompt.match(/List (\d+)/)?.[1] ?? 0));
      const options = Array.from({ length: count }, (_, i) => createPhrase(`${index}x${i}`));
      return count ? `\`\`\`json\n${JSON.stringify({ options })}\n\`\`\`` : `Piece for ${prompt}`;
    };

  test("lists a plan's candidates in one call, and reports tokens and cost", async () => {
    const server = await setUpMockServer(createChatScript(99));
    const model = server.settings({ prices: { prompt: 1e6, completion: 0 } });
    const { drafts, rounds, usage } = await write({ model, prompt: "A poem", n: 3 });
    expect(rounds.map(({ candidates }) => candidates.length)).toEqual([12, 12, 12, 12, 12]);
    const calls = 1 + 4 * 3 + 3;
    expect(server.requests).toHaveLength(calls);
    expect(usage).toMatchObject({ calls, promptTokens: 10 * calls, cost: 10 * calls });
    for (const { plan, answer } of drafts) for (const text of Object.values(plan)) expect(answer).toContain(text);
  });

  test("the remainder of a short list is requested, with the excluded options", async () => {
    const server = await setUpMockServer(createChatScript(3));
    const aspects = [{ tag: "mood", label: "Mood:", description: "how it feels" }];
    const unlike = [{ plan: { mood: "gloomy from the start" } }];
    const { rounds } = await write({ model: server.url, prompt: "A poem", n: 2, aspects, unlike });
    expect(rounds[0].candidates).toHaveLength(8);
    expect(server.requests[1].prompt).toMatch(/how it feels.*gloomy from the start.*one0x2.*List 5/s);
  });

  test("plain sampling sends the prompt as it is", async () => {
    const server = await setUpMockServer(createChatScript(0));
    await write({ model: server.url, prompt: { system: "Be brief", instruction: "A poem" }, n: 2, mode: "plain" });
    const messages = [
      { role: "system", content: "Be brief" },
      { role: "user", content: "A poem" },
    ];
    expect(server.requests.map(({ body }) => body.messages)).toEqual([messages, messages]);
  });

  test("a model that gives no list is an error", async () => {
    const server = await setUpMockServer(() => "I would rather not.");
    await expect(write({ model: server.url, prompt: "A poem" })).rejects.toThrow(/no JSON list/);
  });

  test("a list truncated anywhere gives its complete options, and only those", async () => {
    const option = fc
      .string({ unit: "binary" })
      .map((text) => text.replace(/\p{Cc}/gu, "\n").trim())
      .filter(Boolean);
    const property = fc.property(fc.array(option, { minLength: 1 }), fc.nat(), (options, offset) => {
      const reply = JSON.stringify({ options });
      expect(parseOptions(reply)).toEqual(options);
      const firstOptionEnd = JSON.stringify({ options: [options[0]] }).length - 2;
      const actual = parseOptions(reply.slice(0, firstOptionEnd + (offset % (reply.length - firstOptionEnd))));
      expect(actual).toEqual(options.slice(0, actual.length));
    });
    await fc.assert(property, { seed: 1 });
  });
});

describe("a prefix server", () => {
  async function startLlamaCpp(probeReply: string, reply: (prefix: string, seed: number) => string) {
    const server = await setUpMockServer(
      ({ path, body }) => {
        if (path === "/apply-template") return { json: { prompt: `[${body.messages.at(-1).content}]` } };
        const content = body.temperature === 0 ? probeReply : reply(body.prompt, body.seed);
        return { events: [{ content, stop_type: "eos", tokens_evaluated: 7, tokens_predicted: 2 }] };
      },
      { ownedBy: "llamacpp" },
    );
    return { model: server.url, prefixes: () => server.requests.flatMap(({ body }) => body.prompt ?? []) };
  }
  const aspects = [
    { tag: "mood", label: "Mood:" },
    { tag: "form", label: "Form:" },
  ];
  const request = { prompt: "A poem", n: 2, aspects, pinned: { mood: "glad of it all" } };

  test("a model that plans in tags is recognised, and is prefilled in its format", async () => {
    const { model, prefixes } = await startLlamaCpp("<think>\n<mood>Mood:", (prefix, seed) =>
      prefix.endsWith("Form:") ? ` ${createPhrase(seed)}</form>` : "so\n</think>\nThe poem",
    );
    const { drafts, usage } = await write({ model, ...request });
    const plan = { mood: "glad of it all", form: expect.stringMatching(/^one/) };
    expect(drafts[1]).toEqual({ index: 1, plan, reasoning: "so", answer: "The poem", cut: false });
    expect(prefixes()).toContain(
      `[A poem]<think>\n<mood>Mood: glad of it all</mood>\n<form>Form: ${drafts[1].plan.form}</form>\n`,
    );
    expect(usage).toMatchObject({ calls: 10, promptTokens: 70, completionTokens: 20 });
    await expectError(write({ model, prompt: "A poem" }), "ERR_INVALID_SETTING", "<mood>", "<goal>");
  });

  test("a reasoning model's think block is closed for it", async () => {
    const { model, prefixes } = await startLlamaCpp(
      "<think>\nOkay, the user",
      (_, seed) => ` ${createPhrase(seed)}\nmore`,
    );
    const { drafts } = await write({ model, ...request });
    expect(prefixes()[1]).toBe("[A poem]<think>\n\n</think>\n\nMood: glad of it all\nForm:");
    expect(drafts[0].plan.form).toMatch(/^one\d+ .* four\d+$/);
    expect(prefixes().at(-1)).toMatch(/glad of it all.*<\/think>\n\n$/s);
  });

  test("a draft that starts by copying its plan is resampled", async () => {
    const openings = ["Glad of it all, it says", "Glad of it all again", "Rain fell"];
    const { model } = await startLlamaCpp("Hello", () => openings.shift() ?? "too late");
    const { drafts } = await write({ model, ...request, n: 1, aspects: [aspects[0]] });
    expect(drafts[0].answer).toBe("Rain fell");
  });

  test("a completion stops at the earliest stop text", () => {
    expect(createCompletion("a;b,c", "length", [",", ";"])).toEqual({ text: "a", stop: "stop", stopText: ";" });
    expect(createCompletion("雨\ufffd", "length", [","])).toEqual({ text: "雨", stop: "length" });
  });
});

describe("a file of prompts", () => {
  async function createJob(rows: string[]) {
    const directory = await createTemporaryDirectory();
    const server = await setUpMockServer(({ prompt, body }) =>
      prompt === "bad" ? createErrorResponse(400, "too long") : `${prompt} ${body.seed}`,
    );
    const prompts = join(directory, "prompts.csv");
    const output = join(directory, "out", "drafts.jsonl");
    await writeFile(prompts, ["prompt", ...rows, ""].join("\n"));
    const readLines = async () =>
      (await readFile(output, "utf8"))
        .trim()
        .split("\n")
        .map((line) => JSON.parse(line));
    return {
      server,
      readLines,
      options: { model: server.url, prompts, output, n: 1, mode: "plain", concurrency: 1 } as const,
    };
  }

  test("resumes after an interruption, with the same drafts as an uninterrupted job", async () => {
    const { server, readLines, options } = await createJob(["雨", "b", "b", "c"]);
    const controller = new AbortController();
    const stopped = writeAll({
      ...options,
      signal: controller.signal,
      onProgress: (event) =>
        void (
          event.type === "progress" &&
          event.task === "Writing" &&
          event.done === 2 &&
          controller.abort(new Error("killed"))
        ),
    });
    await expect(stopped).rejects.toThrow("killed");
    await appendFile(options.output, '{"version":1,"id":"to');
    const { seed, ...result } = await writeAll(options);
    expect(result).toMatchObject({ written: 2, resumed: 2, usage: { calls: 2 } });
    expect(server.requests).toHaveLength(4);
    expect(new Set((await readLines()).map(({ drafts }) => drafts[0].answer)).size).toBe(4);
    await writeAll({ ...options, seed, output: `${options.output}2` });
    expect(await readFile(`${options.output}2`, "utf8")).toBe(await readFile(options.output, "utf8"));
  });

  test("a second job on the same file is rejected", async () => {
    const { options, readLines } = await createJob(["a"]);
    const lockOptions = { path: options.output, what: "file", lockfilePath: `${options.output}.lock` };
    const unlock = await acquireExclusiveLock(lockOptions, () => {});
    await expect(writeAll(options)).rejects.toThrow("another process is writing this file");
    await unlock();
    await writeAll(options);
    expect(await readLines()).toHaveLength(1);
  });

  test("a prompt that fails is reported and does not block the others", async () => {
    const { options } = await createJob(["a", "bad", "c"]);
    expect(await writeAll(options)).toMatchObject({
      written: 2,
      failed: [{ line: 3, reason: expect.stringContaining("too long") }],
    });
  });

  test("other settings, and a file that is not a drafts file, are rejected without modifying the file", async () => {
    const { options } = await createJob(["a"]);
    await writeAll(options);
    await expectError(writeAll({ ...options, n: 2 }), "ERR_OUTPUT_CONFLICT", options.output);
    for (const text of ["my notes", "my notes\nmore"]) {
      await writeFile(options.output, text);
      await expect(writeAll(options)).rejects.toThrow(/not a line of drafts/);
      expect(await readFile(options.output, "utf8")).toBe(text);
    }
  });
});
