import { expect, test } from "vitest";
import { openEmbeddingServer } from "../../src/scoring/embedders/server.ts";
import { createEmbeddingResponse, createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { expectInputError } from "../model/scratch.ts";

const TOKEN_LIMIT = 130;
const VOCABULARY = ["sea", "fox"];

/** A token is a word or a Han character. A vector counts the two known words and all other tokens. */
async function openCountingEmbedder(overflow: "truncate" | "reject" | "read") {
  const server = await setUpMockServer(({ body }) => {
    const sequences = body.input.map((text) => text.match(/\p{Script=Han}|\S+/gu));
    if (overflow === "reject" && sequences.some(({ length }) => length > TOKEN_LIMIT)) {
      return createErrorResponse(400, "The input exceeds the context length");
    }
    const vectors = sequences.map((tokens) => {
      const counts = [0, 0, 0, 0];
      for (const token of overflow === "truncate" ? tokens.slice(0, TOKEN_LIMIT) : tokens) {
        counts[VOCABULARY.includes(token) ? VOCABULARY.indexOf(token) : token.length > 1 ? 2 : 3]++;
      }
      return counts;
    });
    return createEmbeddingResponse(vectors);
  });
  return { server, embedder: await openEmbeddingServer(server.settings()) };
}

const STORY = "sea ".repeat(300) + "fox ".repeat(400);

test.each(["truncate", "reject", "read"] as const)(
  "the end of a long text counts if the server's response to overflow is to %s",
  async (overflow) => {
    const { embedder } = await openCountingEmbedder(overflow);
    const [long, short] = await embedder.embed([STORY, "fox"]);
    expect([...long]).toEqual([0.6, 0.8, 0, 0].map((value) => expect.closeTo(value, 1)));
    expect([...short]).toEqual([0, 1, 0, 0]);
  },
);

test("a server that reads complete texts receives each once, and one probe", async () => {
  const { server, embedder } = await openCountingEmbedder("read");
  await embedder.embed([STORY, `${STORY}sea`, `${STORY}fox`]);
  expect(server.requests.map(({ body }) => body.input.length)).toEqual([3, 2]);
});

test("the truncating mode leaves truncation to the server", async () => {
  const { embedder } = await openCountingEmbedder("truncate");
  expect(await embedder.withMode({ truncate: true }).embed([STORY])).toEqual([Float32Array.of(1, 0, 0, 0)]);
});

test("a server that gives all Chinese characters one vector is rejected for Chinese text", async () => {
  const text = "老人每天清晨走到河边";
  const { embedder } = await openCountingEmbedder("read");
  await expectInputError(embedder.embed(["fox", text]), `cannot read the text that begins "${text}"`);
  const computeVector = (input) => [...text].map((character) => Number(input.includes(character)));
  const multilingual = await setUpMockServer(({ body }) => createEmbeddingResponse(body.input.map(computeVector)));
  expect(await (await openEmbeddingServer(multilingual.settings())).embed([text])).toHaveLength(1);
});
