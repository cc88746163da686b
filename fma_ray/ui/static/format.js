// These helpers format figures, times and the names of devices.

const TOOLTIP_LINES = 20;
const UNKNOWN = "–";

export function bytes(count) {
  if (count < 2 ** 30) return `${Math.round(count / 2 ** 20)} MiB`;
  return `${Number((count / 2 ** 30).toFixed(1))} GiB`;
}

export function seconds(count) {
  if (count < 1) return `${Math.round(count * 1000)} ms`;
  if (count < 100) return `${Number(count.toFixed(count < 10 ? 1 : 0))} s`;
  if (count < 6000) return `${Math.round(count / 60)} min`;
  return `${Number((count / 3600).toFixed(count < 36_000 ? 1 : 0))} h`;
}

/** Return the first of `lines` for a tooltip, and say how many are left out. */
export function firstLines(lines) {
  const rest = lines.length - TOOLTIP_LINES;
  return [...lines.slice(0, TOOLTIP_LINES), ...(rest > 0 ? [`and ${rest} more`] : [])].join("\n");
}

/** Format a count that may not be known. */
export const number = (count) => count?.toLocaleString("en") ?? UNKNOWN;
export const milliseconds = (count) => seconds(count / 1000);
export const keyName = (key) => key ?? "no key";
export const clock = (unixTime) => new Date(unixTime * 1000).toTimeString().slice(0, 8);
export const percent = (fraction) => `${Number((fraction * 100).toFixed(2))}%`;
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const phrase = (...parts) => parts.filter(Boolean).join(" · ");
export const tierName = (tier) => (tier === "disk" ? "on the disk" : "in host memory");
export const deviceName = (device) => `${device.kind.toUpperCase()} ${device.index}`;
