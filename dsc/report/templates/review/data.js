// The page's data (see review/data.py). An image is identified by its line index in the CSV.
const data = JSON.parse(getElement("data").textContent);
const cellOfClass = new Map(data.cells);
const examplesOfClass = new Map(data.examples);
