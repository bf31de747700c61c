import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getErrorMessage } from "../../util/errors.ts";
import type { RecipeChoices } from "../protocol.ts";
import { fetchJson, useFetch } from "./api.ts";
import { BusyIndicator, Dialog, ErrorAlert, Field } from "./components.tsx";

const NUMERIC_SETTING_LABELS = {
  "sft.steps": "Cold-start steps",
  "rl.steps": "RL steps",
  "rl.groupSize": "Group size G",
  "rl.branching.branchFactor": "Candidates K",
  "rl.reward.diversityWeight": "Diversity weight λ",
  seed: "Seed",
};

export function NewRun({ onStarted, onClose }: { onStarted(name: string): void; onClose(): void }): VNode {
  const { value: choices, error: choicesError } = useFetch(() => fetchJson<RecipeChoices>("recipes"), "");
  const [error, setError] = useState<string>();

  async function start(form: HTMLFormElement): Promise<void> {
    const filledEntries = [...new FormData(form)].filter(([, value]) => value !== "");
    const { name, recipe, variant, ...overrides } = Object.fromEntries(
      filledEntries.map(([key, value]) => [key, key in NUMERIC_SETTING_LABELS ? Number(value) : value]),
    );
    await fetchJson("runs", { name, recipe, variant, overrides }).then(
      () => onStarted(name as string),
      (cause) => setError(getErrorMessage(cause)),
    );
  }
  const renderOptions = (names: readonly string[]): VNode[] => names.map((name) => <option key={name}>{name}</option>);
  const compareQuickstartFirst = (a: string, b: string): number =>
    Number(b === "quickstart") - Number(a === "quickstart");

  return (
    <Dialog title="New run" onClose={onClose}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          start(event.currentTarget);
        }}
      >
        <div class="form">
          <Field label="Name">
            <input name="name" required placeholder="first-run" />
          </Field>
          <Field label="Recipe">
            <select name="recipe" required>
              {renderOptions(choices?.recipes.toSorted(compareQuickstartFirst) ?? [])}
            </select>
          </Field>
          <Field label="Variant">
            <select name="variant">
              <option value="">none</option>
              {renderOptions(choices?.variants ?? [])}
            </select>
          </Field>
          <Field label="Method">
            <select name="rl.method">
              <option value="">the recipe's</option>
              {renderOptions(choices?.methods ?? [])}
            </select>
          </Field>
          {Object.entries(NUMERIC_SETTING_LABELS).map(([key, label]) => (
            <Field key={key} label={label}>
              <input name={key} type="number" step="any" placeholder="the recipe's" />
            </Field>
          ))}
        </div>
        <p class="hint">
          For any other setting, put a YAML config in the runs directory, and it will be listed as a recipe.
        </p>
        {!choices && !choicesError && <BusyIndicator>Reading the recipes…</BusyIndicator>}
        <ErrorAlert>{error ?? choicesError}</ErrorAlert>
        <div class="actions">
          <button type="button" class="quiet" onClick={onClose}>
            Cancel
          </button>
          <button type="submit" class="primary">
            Start
          </button>
        </div>
      </form>
    </Dialog>
  );
}
