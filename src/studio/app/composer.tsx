// The prompt and its settings.
import type { VNode } from "preact";
import type { Aspect, ModelChoice, WriteRequestBody } from "../protocol.ts";
import { detectLanguage, Field, NumberInput, Switch } from "./components.tsx";
import { getAspectName } from "./tree.tsx";

interface ComposerProps {
  request: WriteRequestBody;
  models: readonly ModelChoice[];
  aspects: readonly Aspect[];
  isBusy: boolean;
  onChange(request: WriteRequestBody): void;
  onWrite(): void;
  onStop(): void;
}

export function Composer({ request, models, aspects, isBusy, onChange, onWrite, onStop }: ComposerProps): VNode {
  const updateRequest = (changes: Partial<WriteRequestBody>): void => onChange({ ...request, ...changes });
  const renderNumberInput = (key: "n" | "temperature" | "maxTokens", min: number, max: number, step?: "any"): VNode => (
    <NumberInput {...{ min, max, step }} value={request[key]} onChange={(value) => updateRequest({ [key]: value })} />
  );
  const unpin = (tag: string): void =>
    updateRequest({ pinned: Object.fromEntries(Object.entries(request.pinned).filter(([key]) => key !== tag)) });
  return (
    <form
      class="composer"
      onKeyDown={(event) => {
        if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
        event.preventDefault();
        event.currentTarget.requestSubmit();
      }}
      onSubmit={(event) => {
        event.preventDefault();
        onWrite();
      }}
    >
      <textarea
        aria-label="Prompt"
        placeholder="What shall we write?"
        required
        lang={detectLanguage(request.prompt)}
        value={request.prompt}
        onInput={(event) => updateRequest({ prompt: event.currentTarget.value })}
      />
      {Object.entries(request.pinned).map(([tag, text]) => (
        <p key={tag} class="pin">
          <b>{getAspectName(aspects, tag)}</b>
          <span lang={detectLanguage(text)}>{text}</span>
          <button
            type="button"
            class="quiet"
            aria-label={`Unpin ${getAspectName(aspects, tag)}`}
            onClick={() => unpin(tag)}
          >
            Unpin
          </button>
        </p>
      ))}
      <div class="controls">
        <Field label="Model">
          <select
            required
            value={request.model}
            onChange={(event) => updateRequest({ model: event.currentTarget.value })}
          >
            {models.map(({ id, label }) => (
              <option key={id} value={id}>
                {label}
              </option>
            ))}
          </select>
        </Field>
        <Field label="Drafts">{renderNumberInput("n", 1, 16)}</Field>
        <Field label="Temperature">{renderNumberInput("temperature", 0, 2, "any")}</Field>
        <Field label="Token limit">{renderNumberInput("maxTokens", 1, 32_768)}</Field>
        <Switch on={request.compare} onChange={(compare) => updateRequest({ compare })}>
          Compare with plain sampling
        </Switch>
        <div class="actions">
          {isBusy && (
            <button type="button" onClick={onStop}>
              Stop
            </button>
          )}
          <button type="submit" class="primary" title="Ctrl+Enter">
            Write
          </button>
        </div>
      </div>
    </form>
  );
}
