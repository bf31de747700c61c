// One node of the plan tree, to edit, pin or branch from.
import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { Aspect, Plan } from "../protocol.ts";
import { Dialog, detectLanguage } from "./components.tsx";
import { getAspectName, type PlanNode } from "./tree.tsx";

interface EditorProps {
  node: PlanNode;
  aspects: readonly Aspect[];
  onPin(pins: Plan): void;
  onBranch(pins: Plan): void;
  onClose(): void;
}

export function NodeEditor({ node, aspects, onPin, onBranch, onClose }: EditorProps): VNode {
  const { tag, text, ancestors } = node;
  const [editedText, setEditedText] = useState(text);
  const pin = { [tag]: editedText.trim() };
  // An invalid candidate may have no text, which cannot be pinned.
  const path = Object.fromEntries(Object.entries(ancestors).filter(([, text]) => text.trim()));
  const createClosingHandler = (action: () => void) => (): void => {
    action();
    onClose();
  };
  return (
    <Dialog title={getAspectName(aspects, tag)} onClose={onClose}>
      <textarea
        aria-label="Text of the aspect"
        rows={4}
        lang={detectLanguage(editedText)}
        value={editedText}
        onInput={(event) => setEditedText(event.currentTarget.value)}
      />
      <p class="hint">
        <b>Pin</b> holds this aspect in your next drafts and varies the rest. <b>Branch from here</b> also holds the
        aspects above it, and writes at once.
      </p>
      <div class="actions">
        <button type="button" class="quiet" onClick={onClose}>
          Cancel
        </button>
        <button type="button" disabled={!pin[tag]} onClick={createClosingHandler(() => onPin(pin))}>
          Pin
        </button>
        <button
          type="button"
          class="primary"
          disabled={!pin[tag]}
          onClick={createClosingHandler(() => onBranch({ ...path, ...pin }))}
        >
          Branch from here
        </button>
      </div>
    </Dialog>
  );
}
