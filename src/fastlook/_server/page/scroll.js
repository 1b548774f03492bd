// Keeps the end of the conversation in view, until the reader scrolls up and again once they are back.

const NEAR_END_PX = 48;
const SCROLL_PAUSE_MS = 300; // a longer gap between scroll events starts a new movement

let following = true;
let lastTop = 0;
let lastScrollAt = 0;
let aimedAt = 0; // where the end was when the reader set off: a growing answer moves it on meanwhile

const scrollEnd = () => $("scroller").scrollHeight - $("scroller").clientHeight;

function setFollowing(value) {
  following = value;
  if (following && $("turns").firstChild) $("scroller").scrollTop = scrollEnd();
  lastTop = $("scroller").scrollTop;
  $("to-end").hidden = following || scrollEnd() - lastTop < NEAR_END_PX;
}

function trackEnd() {
  const [top, now] = [$("scroller").scrollTop, performance.now()];
  if (top === lastTop) return setFollowing(following);
  if (top < lastTop || now - lastScrollAt > SCROLL_PAUSE_MS) aimedAt = scrollEnd();
  lastScrollAt = now;
  // Content that shrinks also moves the view up, but leaves it at the end.
  setFollowing(top < lastTop ? scrollEnd() - top < 2 : aimedAt - top < NEAR_END_PX);
}

$("to-end").onclick = () => setFollowing(true);
$("scroller").onscroll = trackEnd;
const sizes = new ResizeObserver(trackEnd);
sizes.observe($("turns"));
sizes.observe($("scroller"));
