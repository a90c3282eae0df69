// The dialog that lists the shortcuts.

import { COMMANDS, formatShortcut, registerCommands } from "../commands.js";
import { byId, html } from "../dom.js";

const OTHER_SHORTCUTS = {
  Look: [
    ["Zoom", "Scroll"],
    ["Move the image", "Space + drag"],
    ["Add to the object", "⇧ click"],
    ["Cut from the object", "Right-click"],
    ["Choose a class", "1 to 9"],
  ],
};

for (const [group, commands] of Object.entries(COMMANDS)) {
  const shortcuts = [
    ...Object.entries(commands).map(([name, [label]]) => [label, formatShortcut(name)]),
    ...(OTHER_SHORTCUTS[group] ?? []),
  ];
  const items = shortcuts.map(([label, key]) =>
    html("div", null, html("dt", null, label), html("dd", null, html("kbd", null, key))),
  );
  byId("shortcuts").append(html("section", null, html("h3", null, group), html("dl", null, ...items)));
}
registerCommands({ help: () => byId("help-dialog").showModal() });
