// These helpers format figures, and give devices their names and models their colours.

const HUES = [262, 165, 55, 315, 215, 125, 350, 290, 90, 190, 240];
const TOOLTIP_LINES = 20;
const hues = new Map();

/** Return a model's colour as a style. The model keeps it for as long as the page is open. */
export function colour(model) {
  if (!hues.has(model)) hues.set(model, HUES[hues.size % HUES.length]);
  return { "--hue": hues.get(model) };
}

export function bytes(count) {
  if (count < 2 ** 30) return `${Math.round(count / 2 ** 20)} MiB`;
  return `${Number((count / 2 ** 30).toFixed(1))} GiB`;
}

export function seconds(count) {
  if (count < 1) return `${Math.round(count * 1000)} ms`;
  if (count < 100) return `${Number(count.toFixed(count < 10 ? 1 : 0))} s`;
  return count < 6000 ? `${Math.round(count / 60)} min` : `${Math.round(count / 3600)} h`;
}

/** Return the first of `lines` for a tooltip, and say how many are left out. */
export function firstLines(lines) {
  const rest = lines.length - TOOLTIP_LINES;
  return [...lines.slice(0, TOOLTIP_LINES), ...(rest > 0 ? [`and ${rest} more`] : [])].join("\n");
}

export const clock = (unixTime) => new Date(unixTime * 1000).toTimeString().slice(0, 8);
export const percent = (fraction) => `${Number((fraction * 100).toFixed(2))}%`;
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const phrase = (...parts) => parts.filter(Boolean).join(" · ");
export const tierName = (tier) => (tier === "disk" ? "on the disk" : "in host memory");
export const deviceName = (device) => `${device.kind.toUpperCase()} ${device.index}`;
export const holdsShare = (engine) => !["asleep", "failed"].includes(engine.state);
