// The teacher's prompts. The teacher sees the answer, but responds as a writer who has not yet written it.
import type { Aspect } from "../method/aspects.ts";
import { getLabel } from "../method/format.ts";
import { type Example, formatTranscript } from "../method/prompt.ts";
import { detectLanguage, type Language } from "../method/text.ts";
import { type DataSettings, PLACEHOLDER } from "./settings.ts";

export type TeacherCall = "reasoning" | "plan" | "revision";

const TEMPLATES: Record<TeacherCall, Record<Language, string>> = {
  reasoning: {
    en: `Here are a writing request and the piece that a writer ended up with.

<request>
{instruction}
</request>

<piece>
{answer}
</piece>

Write what went through the writer's mind before the first word was on the page. Work out what matters in the request, try a few different directions, weigh them, and settle on the one that the piece takes.

Think in the first person, in a few flowing paragraphs without lists or headings. The piece does not exist yet, so do not quote it, review it or mention having seen it. Use the language of the request. Reply with the thinking alone.`,
    zh: `下面是一个写作要求，以及作者最后写成的作品。

<要求>
{instruction}
</要求>

<作品>
{answer}
</作品>

请写出作者动笔之前的思考：先想清楚这个要求的关键所在，再尝试几个不同的方向，比较得失，最后选定作品实际采用的那一个。

用第一人称，写成几段连贯的文字，不要列表和标题。此时作品还不存在，所以不要引用或评价它，也不要提到你看过它。请用中文，只回复思考本身。`,
  },
  plan: {
    en: `Here are a writing request and the piece that a writer ended up with.

<request>
{instruction}
</request>

<piece>
{answer}
</piece>

Write the plan that the writer made beforehand, one that would lead to this piece rather than to any other. Be concrete about structure and technique. The piece does not exist yet, so state intentions, and do not quote or review it.

Reply with one JSON object that has these keys. Each value is one to three sentences in the language of the request.
{aspects}`,
    zh: `下面是一个写作要求，以及作者最后写成的作品。

<要求>
{instruction}
</要求>

<作品>
{answer}
</作品>

请写出作者动笔之前定下的计划，照着它写出来的应当正是这一篇。结构和手法要写得具体。此时作品还不存在，所以只写打算怎么做，不要引用或评价它。

只回复一个 JSON 对象，包含下列各键，每个值是一到三句中文。
{aspects}`,
  },
  revision: {
    en: `A writer has a request, a plan for it, and some first thoughts.

<request>
{instruction}
</request>

<plan>
{plan}
</plan>

<thoughts>
{reasoning}
</thoughts>

Rewrite the thoughts so that they agree with the plan. Keep their information and their searching, first-person voice. Give each point of the plan a paragraph of its own, without naming the point or mentioning the plan: consider other ways to go, then choose the plan's.

Nothing has been written yet, so do not write or review the piece. Use no lists or headings. Use the language of the request. Reply with the rewritten thoughts alone.`,
    zh: `一位作者手头有一个写作要求、一份计划和一些初步的想法。

<要求>
{instruction}
</要求>

<计划>
{plan}
</计划>

<想法>
{reasoning}
</想法>

请改写这些想法，使它们与计划一致。保留原有的信息和第一人称、边想边探索的语气。计划的每一项各写一段，但不要点出该项的名称，也不要提到计划：先考虑别的写法，再选定计划中的那一种。

此时还没有动笔，所以不要写出或评价作品。不要列表和标题。请用中文，只回复改写后的想法。`,
  },
};

/** `aspects` are those to plan or revise. Placeholders are replaced in one pass, so braces in a row stay literal. */
export function buildTeacherPrompt(
  call: TeacherCall,
  example: Example,
  aspects: readonly Aspect[],
  templates: DataSettings["templates"],
): string {
  const language = detectLanguage(example.instruction);
  const customTemplate = templates[call];
  const template =
    (typeof customTemplate === "string" ? customTemplate : customTemplate?.[language]) ?? TEMPLATES[call][language];
  const formatAspects = (formatAspect: (aspect: Aspect) => string): string => aspects.map(formatAspect).join("\n");
  const placeholders: Record<string, string | undefined> = {
    instruction: formatTranscript(example),
    answer: example.answer,
    reasoning: example.reasoning,
    aspects: formatAspects((aspect) =>
      `"${aspect.tag}": ${getLabel(aspect, language)} ${aspect.description ?? ""}`.trim(),
    ),
    plan: formatAspects((aspect) => `${getLabel(aspect, language)} ${example.plan?.[aspect.tag] ?? ""}`),
  };
  return template.replace(PLACEHOLDER, (_, name) => placeholders[name] ?? "");
}
