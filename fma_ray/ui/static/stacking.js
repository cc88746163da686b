// This module lays out the spans of one device, so that those that overlap lie one above another.

const TOLERANCE = 1e-3;

/**
 * Return the boxes that draw `spans`, which are oldest first and have `from`, `to` and `share`.
 * A box has its `span`, its own `from` and `to`, and a `top`, as a fraction of the device.
 *
 * A span takes the first gap that fits it. If the free room is in several gaps, the other spans
 * move up at that moment, and go on in new boxes. So a lane is always as high as one device.
 */
export function stack(spans) {
  const boxes = [];
  let open = [];
  const add = (span, from, top) => {
    const box = { span, from, to: span.to, top };
    boxes.push(box);
    return box;
  };
  for (const span of spans) {
    open = open.filter(({ to }) => to > span.from).sort((a, b) => a.top - b.top);
    if (firstGap(open, span.share) + span.share > 1 + TOLERANCE) {
      let bottom = 0;
      open = open.map((box) => {
        const top = bottom;
        bottom += box.span.share;
        if (box.top - top < TOLERANCE) return box;
        box.to = span.from;
        return add(box.span, span.from, top);
      });
    }
    open.push(add(span, span.from, Math.min(firstGap(open, span.share), 1 - span.share)));
  }
  return boxes;
}

/** Return the top of the first gap that fits `share`, or else the bottom of the last box. */
function firstGap(boxes, share) {
  let top = 0;
  for (const box of boxes) {
    if (top + share <= box.top + TOLERANCE) break;
    top = Math.max(top, box.top + box.span.share);
  }
  return top;
}
