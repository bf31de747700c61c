import { readFileSync } from "node:fs";
import { join } from "node:path";
import { buildData } from "../../src/pipeline/data-jobs.ts";
import type { MockRequest } from "../clients/openai/mock-server.ts";
import { formatCsv, writeTempFile } from "../data/helpers.ts";
import { createTestDirectory } from "../model/scratch.ts";

export const createStories = (count: number) =>
  Array.from({ length: count }, (_, i) => ({ prompt: `Write about thing${i}.`, story: `Once there was thing${i}.` }));

export const writeStoriesFile = (count: number) => writeTempFile("stories.csv", formatCsv(createStories(count)));

export const readJsonlRows = (file: string) =>
  readFileSync(file, "utf8")
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));

export function getCallType({ body, prompt }: MockRequest) {
  return body.response_format ? "plan" : /<thoughts>|<想法>/.test(prompt) ? "revision" : "reasoning";
}

/** Returns a valid response that names the call and the row. */
export function respondAsTeacher(request: MockRequest) {
  const isChinese = request.prompt.includes("请用中文") || request.prompt.includes("三句中文");
  const subject = request.prompt.match(/thing\d+/)?.[0] ?? "it";
  if (getCallType(request) !== "plan")
    return isChinese ? "我想先写雨声，再写归人。" : `My ${getCallType(request)} on ${subject}.`;
  const tags: string[] = request.body.response_format.json_schema.schema.required;
  const getAspectText = (tag: string, i: number) =>
    isChinese ? ["写给游子", "窗前细雨", "由近及远", "平淡克制", "四行短句"][i] : `The ${tag} of ${subject}`;
  return JSON.stringify(Object.fromEntries(tags.map((tag, i) => [tag, getAspectText(tag, i)])));
}

/** Returns a function that builds into the same output directory on every call. */
export function createBuilder(data: object, rest: object = {}) {
  const output = join(createTestDirectory({}), "run");
  const config = { output, data, ...rest };
  const build = (overrides: string[] = [], options = {}) => buildData({ config, overrides, ...options });
  return Object.assign(build, { config });
}
