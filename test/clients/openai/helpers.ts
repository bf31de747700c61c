import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import type { ChatRequest } from "../../../src/clients/types.ts";
import type { ProgressEvent } from "../../../src/util/progress.ts";

export function createChatRequest(content: string, overrides: Partial<ChatRequest<string>> = {}): ChatRequest<string> {
  return {
    messages: [{ role: "user", content }],
    temperature: 1,
    maxTokens: 50,
    accept: (reply) => reply.text,
    ...overrides,
  };
}

/** Returns the path of a nonexistent file, in a directory that is deleted when the test ends. */
export function createTemporaryCachePath() {
  const directory = mkdtempSync(join(tmpdir(), "dpwriter-replies-"));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return join(directory, "replies.jsonl");
}

export function createWarningLog() {
  const warnings: string[] = [];
  return { warnings, onProgress: (event: ProgressEvent) => event.type === "warning" && warnings.push(event.message) };
}
