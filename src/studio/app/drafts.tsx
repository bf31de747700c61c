// Drafts side by side, with the phrases that they share marked.
import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import type { DraftSet, DraftView } from "../protocol.ts";
import { detectLanguage, formatFixed } from "./components.tsx";
import { downloadText } from "./storage.ts";

interface DraftsProps {
  title: string;
  set: DraftSet;
  /** Whether the drafts come from the plan tree's branches, whose colours they then use. */
  isBranched: boolean;
  renderFooter?(draft: DraftView, index: number): ComponentChildren;
}

export function Drafts({ title, set: { drafts, measures, tokens }, isBranched, renderFooter }: DraftsProps): VNode {
  return (
    <section aria-label={title}>
      <div class="heading">
        <h3>{title}</h3>
        {measures && (
          <dl class="figures">
            <Metric
              name="EAD"
              about="Distinct words, adjusted for length, out of 100"
              value={formatFixed(measures.ead, 1)}
            />
            <Metric
              name="Distinct-2"
              about="The share of word pairs that are distinct"
              value={formatFixed(measures.distinct, 1)}
            />
            <Metric name="Words" about="Mean length; characters in Chinese" value={formatFixed(measures.words, 0)} />
            {tokens !== undefined && <Metric name="Tokens" about="Sampled, with all candidates" value={`${tokens}`} />}
          </dl>
        )}
        {drafts.some(({ repeats }) => repeats?.length) && (
          <span class="hint">
            <span class="swatch" /> shared with another draft
          </span>
        )}
      </div>
      <div class="drafts">
        {drafts.map((draft, i) => (
          <article key={i} class={`draft hue-${isBranched ? i % 8 : "none"}`} aria-label={`Draft ${i + 1}`}>
            <header>
              <span class="badge">{i + 1}</span>
              <Actions answer={draft.answer} number={i + 1} />
            </header>
            {!isBranched && <CollapsibleText title="Plan" text={Object.values(draft.plan).join("\n")} />}
            <CollapsibleText title="Reasoning" text={draft.reasoning} />
            <p class="prose" lang={detectLanguage(draft.answer)}>
              {highlightRepeats(draft)}
            </p>
            {draft.cut ? (
              <p class="flaw">Cut off at the token limit</p>
            ) : (
              draft.problem && <p class="flaw">Problem: {draft.problem}</p>
            )}
            {renderFooter && <footer>{renderFooter(draft, i)}</footer>}
          </article>
        ))}
      </div>
    </section>
  );
}

export function Metric({ name, about, value }: Record<"name" | "about" | "value", string>): VNode {
  return (
    <div title={about}>
      <dt>{name}</dt>
      <dd>{value}</dd>
    </div>
  );
}

function CollapsibleText({ title, text }: Record<"title" | "text", string>): VNode | null {
  return text ? (
    <details>
      <summary>{title}</summary>
      <p lang={detectLanguage(text)}>{text}</p>
    </details>
  ) : null;
}

function Actions({ answer, number }: { answer: string; number: number }): VNode {
  const [label, setLabel] = useState("Copy");
  async function copy(): Promise<void> {
    setLabel(
      await navigator.clipboard.writeText(answer).then(
        () => "Copied",
        () => "Not allowed",
      ),
    );
    setTimeout(() => setLabel("Copy"), 1500);
  }
  return (
    <>
      <button type="button" class="quiet" disabled={!answer} onClick={copy}>
        {label}
      </button>
      <button
        type="button"
        class="quiet"
        disabled={!answer}
        onClick={() => downloadText(`draft-${number}.txt`, answer)}
      >
        Save
      </button>
    </>
  );
}

function highlightRepeats({ answer, repeats = [] }: DraftView): ComponentChildren {
  const parts = repeats.flatMap(({ start, end }, i) => [
    answer.slice(repeats[i - 1]?.end ?? 0, start),
    <mark key={start}>{answer.slice(start, end)}</mark>,
  ]);
  return [...parts, answer.slice(repeats.at(-1)?.end ?? 0)];
}
