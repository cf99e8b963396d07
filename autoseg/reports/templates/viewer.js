// Draws `meshes` back to front on a plain canvas, which needs no GPU. Vertices are LPS, within 1000 of their centre.
const canvas = document.getElementById("meshes"), pen = canvas.getContext("2d");
let turn = 0, tilt = 0, zoom = 1, due = false;

function seen(x, y, z) {  // right, up, and towards the reader, who starts in front of the patient
  const depth = x * Math.sin(-turn) - y * Math.cos(turn);
  return [x * Math.cos(turn) - y * Math.sin(turn), z * Math.cos(tilt) - depth * Math.sin(tilt),
          z * Math.sin(tilt) + depth * Math.cos(tilt)];
}

function draw() {
  due = false;
  const scale = zoom * canvas.height / 2000, faces = [];
  for (const {colour, vertices: v, faces: f} of meshes) {
    const points = Array.from({length: v.length / 3}, (_, n) => seen(v[3 * n], v[3 * n + 1], v[3 * n + 2]));
    for (let n = 0; n < f.length; n += 3) {
      const [a, b, c] = [points[f[n]], points[f[n + 1]], points[f[n + 2]]];
      const u = b.map((value, k) => value - a[k]), w = c.map((value, k) => value - a[k]);
      const normal = [u[1] * w[2] - u[2] * w[1], u[2] * w[0] - u[0] * w[2], u[0] * w[1] - u[1] * w[0]];
      if (normal[2] <= 0) continue;
      const light = 0.3 + 0.7 * Math.max(0, -0.3 * normal[0] + 0.4 * normal[1] + 0.87 * normal[2]) / Math.hypot(...normal);
      faces.push([a[2] + b[2] + c[2], `rgb(${colour.map(part => Math.round(part * light))})`, a, b, c]);
    }
  }
  pen.setTransform(1, 0, 0, 1, canvas.width / 2, canvas.height / 2);
  pen.clearRect(-canvas.width, -canvas.height, 2 * canvas.width, 2 * canvas.height);
  for (const [, colour, ...corners] of faces.sort((first, second) => first[0] - second[0])) {
    pen.fillStyle = pen.strokeStyle = colour;
    pen.beginPath();
    for (const [x, y] of corners) pen.lineTo(x * scale, -y * scale);
    pen.closePath();
    pen.fill();
    pen.stroke();
  }
  pen.fillStyle = "#c9d1d9";
  pen.font = "14px sans-serif";
  for (const [name, ...axis] of [["L", 1, 0, 0], ["A", 0, -1, 0], ["S", 0, 0, 1]]) {
    const [x, y] = seen(...axis);
    pen.fillText(name, 45 - canvas.width / 2 + 30 * x, canvas.height / 2 - 40 - 30 * y);
  }
}

function move(across, down, closer = 1) {
  turn += across, tilt = Math.max(-1.57, Math.min(1.57, tilt + down)), zoom = Math.max(0.3, Math.min(8, zoom * closer));
  if (!due) due = requestAnimationFrame(draw);
}

canvas.onpointerdown = event => canvas.setPointerCapture(event.pointerId);
canvas.onpointermove = event => { if (event.buttons) move(event.movementX / 100, event.movementY / 100); };
canvas.onwheel = event => { event.preventDefault(); move(0, 0, event.deltaY < 0 ? 1.1 : 1 / 1.1); };
canvas.onkeydown = event => {
  const step = {ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowUp: [0, -0.2], ArrowDown: [0, 0.2]}[event.key];
  if (step) { event.preventDefault(); move(...step); }
};
draw();
