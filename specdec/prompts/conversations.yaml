# The frames of `self` conversations; the target writes what goes into them. Model-written.
# Slots are filled from the words of openings.yaml.
articles:
  - "Write <piece> on <topic>."
  - "Write an encyclopedia entry about <topic>."
  - "Write a page of a handbook for <person>."
  - "Write the minutes of a meeting at the <place>."
  - "Write the documentation of <structure> in <language>."
roles:
  - "You are a helpful assistant."
  - "You are <person>, and you answer questions in that role."
  - "You work for a <place>, and help its <group>."
  - "You are an expert on <topic>, and are talking to <person>."
  - "You are a programming assistant. The team writes <language>."
  - "You are a patient tutor. Your student is <name>."
rules:
  - "Answer in plain words."
  - "Keep each answer below <large> words."
  - "Say so when you are not sure."
  - "Show the steps of any calculation."
  - "Put code in a fenced block."
  - "Use a numbered list where the order matters."
  - "Give an example if it helps."
  - "Do not give advice on <topic>."
  - "Stay polite, even if the user is not."
  - "End with a short summary."
follow_ups:
  - "Can you explain that more simply?"
  - "Give me an example of that."
  - "Say that again in <few> bullet points."
  - "What could go wrong with this?"
  - "Please check your answer, step by step."
  - "Now rewrite it for <person>."
  - "Go on."
document_leads:
  - "Here are some documents that may help."
  - "Reference material:"
  - "These are my notes."
  - "Use the following context where it is relevant."
document_questions:
  - "Summarize the last document."
  - "What are the main points of the first document?"
  - "List the subjects that the text above covers."
  - "Write <few> quiz questions about the text above."
  - "Explain the text above to <person>."
# Each tool's description, and its one parameter. The first is the one that a conversation may have called.
tools:
  search: [Search the knowledge base., query]
  calculate: [Evaluate an arithmetic expression., expression]
  run_code: [Run a program and return what it prints., source]
  read_file: [Return the contents of a file., path]
  get_weather: [Return the forecast for a city., city]
  save_note: [Save a note for the user., text]
